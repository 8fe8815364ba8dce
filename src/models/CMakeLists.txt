target_sources(tare_rooms PRIVATE
  decoder.cpp family.cpp generation_config.cpp model.cpp random_model.cpp rope.cpp weight_store.cpp
  families/gemma3.cpp families/llama.cpp families/mistral.cpp families/qwen.cpp
  gated_delta.cpp families/qwen3_5.cpp
  mixture.cpp families/granite_moe.cpp families/mixtral.cpp families/qwen3_moe.cpp
  families/gemma4.cpp families/gemma4_layers.cpp families/phi3.cpp families/smollm3.cpp)
