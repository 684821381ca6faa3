if(SHUTTLE_HAS_LIBFABRIC)
  shuttle_compile_together(shuttle libfabric
    carrier.cpp
    catalogue.cpp
    choice.cpp
    endpoint.cpp
    library.cpp
    open.cpp)
  target_include_directories(shuttle SYSTEM PRIVATE ${SHUTTLE_LIBFABRIC_HEADERS})
  target_link_libraries(shuttle PRIVATE ${CMAKE_DL_LIBS})
else()
  message(STATUS "Building without the libfabric port, which needs libfabric-dev 1.17 or later")
  target_sources(shuttle PRIVATE absent.cpp)
endif()
