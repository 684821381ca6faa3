# The libfabric port needs only headers: the library is loaded at run time.
find_path(SHUTTLE_LIBFABRIC_HEADERS rdma/fabric.h
  HINTS ENV LIBFABRIC_ROOT PATHS /opt/amazon/efa PATH_SUFFIXES include
  DOC "The folder that holds libfabric's rdma/fabric.h")

set(found OFF)
if(EXISTS "${SHUTTLE_LIBFABRIC_HEADERS}/rdma/fabric.h")
  file(READ ${SHUTTLE_LIBFABRIC_HEADERS}/rdma/fabric.h fabric_header)
  if(fabric_header MATCHES "FI_MAJOR_VERSION ([0-9]+)[\r\n]+#define FI_MINOR_VERSION ([0-9]+)")
    if("${CMAKE_MATCH_1}.${CMAKE_MATCH_2}" VERSION_GREATER_EQUAL 1.17)
      set(found ON)
    endif()
  endif()
endif()
set(SHUTTLE_HAS_LIBFABRIC ${found} CACHE INTERNAL "For the tests and benchmarks")

if(found)
  shuttle_port(libfabric carrier.cpp catalogue.cpp choice.cpp endpoint.cpp library.cpp port.cpp)
  target_include_directories(shuttle SYSTEM PRIVATE ${SHUTTLE_LIBFABRIC_HEADERS})
  target_link_libraries(shuttle PRIVATE ${CMAKE_DL_LIBS})
else()
  message(WARNING "Building without the libfabric port, which several nodes need unless they use "
    "NVSHMEM. Install libfabric-dev 1.17 or later, or set LIBFABRIC_ROOT, and build again.")
endif()
