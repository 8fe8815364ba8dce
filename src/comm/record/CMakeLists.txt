target_sources(tare_rooms PRIVATE folder.cpp process.cpp recorder.cpp)
