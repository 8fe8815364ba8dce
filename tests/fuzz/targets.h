// Tare's parsers, each given arbitrary bytes. A target returns whether they were accepted, and
// aborts if an accepted input breaks a promise, or a refusal is not one printable line.
#pragma once

#include <string_view>

namespace tare::fuzz {

bool safetensors_header(std::string_view input);
/// A whole file. Whatever is read must also come back from an archive.
bool safetensors(std::string_view input);
/// A zip file, which must come back from an archive if its members are found.
bool zip(std::string_view input);
/// A GGUF file, from its header to a graph. It must also come back from an archive.
bool gguf(std::string_view input);
/// A folder's manifest, whose checksum is first put right.
bool manifest(std::string_view input);
/// An archive, whose checksums are first put right so that what lies behind them is reached.
bool packed(std::string_view input);
/// The header of a converted model's file, whose 128 bytes of data are all ones.
bool converted(std::string_view input);
/// A line of config.json, and one with the header of a file whose 512 bytes of data are zeros.
bool quantised(std::string_view input);
/// From the text of a config.json to a graph.
bool config(std::string_view input);
/// Three records of equal size, their checksums put right, through to a diagnosis and a timeline.
bool records(std::string_view input);
/// A KV stream, whose seals are first put right.
bool prefix(std::string_view input);
/// Stored arrays, whose seals are first put right, at their loosest and their tightest bound.
bool arrays(std::string_view input);
/// A .npy file.
bool npy(std::string_view input);

}  // namespace tare::fuzz
