target_sources(tare_rooms PRIVATE
  admission.cpp channel.cpp generation.cpp inbox.cpp loop.cpp
  notifier.cpp page_pool.cpp sampler.cpp scheduler.cpp sequence.cpp sizing.cpp)
