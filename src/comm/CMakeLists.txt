add_subdirectory(record)
