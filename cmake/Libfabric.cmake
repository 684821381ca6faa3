# The libfabric port needs only headers: the library is loaded at run time.
find_path(SHUTTLE_LIBFABRIC_HEADERS rdma/fabric.h
  HINTS ENV LIBFABRIC_ROOT PATHS /opt/amazon/efa PATH_SUFFIXES include
  DOC "The folder that holds libfabric's rdma/fabric.h")

set(SHUTTLE_HAS_LIBFABRIC OFF)
if(EXISTS "${SHUTTLE_LIBFABRIC_HEADERS}/rdma/fabric.h")
  file(READ ${SHUTTLE_LIBFABRIC_HEADERS}/rdma/fabric.h fabric_header)
  if(fabric_header MATCHES "FI_MAJOR_VERSION ([0-9]+)[\r\n]+#define FI_MINOR_VERSION ([0-9]+)")
    if("${CMAKE_MATCH_1}.${CMAKE_MATCH_2}" VERSION_GREATER_EQUAL 1.17)
      set(SHUTTLE_HAS_LIBFABRIC ON)
    endif()
  endif()
endif()
