target_sources(tare_rooms PRIVATE inspect.cpp)
