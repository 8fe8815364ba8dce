#include "io/model_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/files/file.h"
#include "io/archive_index.h"
#include "io/config.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

constexpr auto kModelFileNames =
    std::to_array<std::string_view>({"adapter_config.json",
                                     "added_tokens.json",
                                     "chat_template.jinja",
                                     "chat_template.json",
                                     "config.json",
                                     "config_sentence_transformers.json",
                                     "generation_config.json",
                                     "hf_quant_config.json",
                                     "merges.txt",
                                     "model_index.json",
                                     "modules.json",
                                     "normalizer.json",
                                     "optimizer.pt",
                                     "preprocessor_config.json",
                                     "processor_config.json",
                                     "quant_config.json",
                                     "quantize_config.json",
                                     "scheduler.pt",
                                     "scheduler_config.json",
                                     "sentence_bert_config.json",
                                     "sentencepiece.bpe.model",
                                     "special_tokens_map.json",
                                     "spiece.model",
                                     "tekken.json",
                                     "tokenizer.json",
                                     "tokenizer.model",
                                     "tokenizer_config.json",
                                     "trainer_state.json",
                                     "video_preprocessor_config.json",
                                     "vocab.json",
                                     "vocab.txt"});

bool has_ending(const fs::path& file, std::string_view ending) {
  const std::string name = file.filename();
  return name.ends_with(ending) && !name.starts_with("._");
}

/// Whether a folder at the top is that of the templates, or a part of a Diffusers pipeline.
bool is_model_subfolder(const fs::path& root, const fs::path& name) {
  const fs::path pipeline = root / "model_index.json";
  return name == kTemplateFolder || (!name.has_parent_path() && is_present(pipeline) &&
                                     Config::read(pipeline).has(name.string()));
}

/// Whether the link would lead to the same place in a copy of the folder.
bool leads_inside(const fs::path& root, const fs::path& name, const fs::path& target) {
  const fs::path inside = (name.parent_path() / target).lexically_normal();
  // git-annex keeps the content of its links in .git, which is left out.
  return inside.is_relative() && *inside.begin() != ".." &&
         std::find(inside.begin(), inside.end(), ".git") == inside.end() &&
         lies_within(root / name, root);
}

}  // namespace

bool names_safetensors(const fs::path& file) { return has_ending(file, ".safetensors"); }

bool names_safetensors_archive(const fs::path& file) {
  return has_ending(file, ".safetensors.tare");
}

bool names_torch_file(const fs::path& file) {
  return std::ranges::any_of(std::array{".pt", ".pth", ".pth.tar", ".bin", ".ckpt"},
                             [&](const char* ending) { return has_ending(file, ending); });
}

bool names_gguf(const fs::path& file) { return has_ending(file, ".gguf"); }

bool names_model_file(const fs::path& file) {
  const std::string name = file.extension() == kArchiveExtension ? file.stem() : file.filename();
  const bool is_pickled =
      name.find("pytorch_model") != name.npos || name.starts_with("adapter_model");
  return names_safetensors(name) || names_gguf(name) ||
         has_ending(name, ".safetensors.index.json") ||
         (is_pickled && (has_ending(name, ".bin") || has_ending(name, ".bin.index.json"))) ||
         (file.parent_path().filename() == kTemplateFolder && has_ending(name, ".jinja")) ||
         std::ranges::count(kModelFileNames, name) > 0;
}

Tree list_model(const fs::path& root, std::vector<std::string>& notes) {
  return list_tree(root, [&](const fs::path& name) {
    const fs::path link = root / name;
    const fs::path target = target_of(link);
    if (leads_inside(root, name, target)) {
      // Weights change their name when they are packed, which one link can follow, but no chain.
      const auto is_same_kind =
          names_safetensors(name) ? names_safetensors : names_safetensors_archive;
      return is_same_kind(name) && !(is_same_kind(target) && type_of(link.parent_path() / target) ==
                                                                 fs::file_type::regular);
    }
    const bool to_folder = is_folder(link);
    if (!to_folder && target.is_relative() && target.parent_path().filename() == "blobs")
      return true;
    const bool is_own = to_folder ? is_model_subfolder(root, name) : names_model_file(name);
    notes.push_back(fmt::format("{} is a link to {}, {}", link.string(), target.string(),
                                is_own ? "whose content is taken" : "and stays a link"));
    return is_own;
  });
}

}  // namespace tare
