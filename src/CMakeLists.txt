# A folder includes only those before it. protocol/, which follows common/, is all headers.
add_subdirectory(common)
add_subdirectory(bootstrap)
add_subdirectory(memory)
add_subdirectory(net)
add_subdirectory(backend)
add_subdirectory(runtime)
