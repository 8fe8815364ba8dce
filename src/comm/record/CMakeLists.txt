target_sources(tare_rooms PRIVATE
  diagnosis.cpp folder.cpp hang.cpp job.cpp process.cpp record.cpp recorder.cpp slowness.cpp
  stall.cpp timeline.cpp)
