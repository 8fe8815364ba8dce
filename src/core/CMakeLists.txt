target_sources(tare_rooms PRIVATE dtype.cpp machine.cpp)
