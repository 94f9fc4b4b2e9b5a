add_subdirectory(base)
add_subdirectory(config)
add_subdirectory(net)
add_subdirectory(reduce)
