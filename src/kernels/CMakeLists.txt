add_library(tare_gpu INTERFACE)
