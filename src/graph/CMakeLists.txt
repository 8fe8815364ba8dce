target_sources(tare_rooms PRIVATE graph.cpp plan.cpp rewrite.cpp runner.cpp step.cpp weights.cpp)
