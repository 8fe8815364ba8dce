// Tare's parsers, each given arbitrary bytes. A target returns whether they were accepted, and
// aborts if an accepted input breaks a promise, or a refusal is not one printable line.
#pragma once

#include <string_view>

namespace tare::fuzz {

bool safetensors_header(std::string_view input);
/// From the text of a config.json to a graph.
bool config(std::string_view input);

}  // namespace tare::fuzz
