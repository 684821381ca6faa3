shuttle_compile_together(shuttle setup
  connect.cpp
  deferred_heap.cpp
  drain.cpp
  footprint.cpp
  network_settings.cpp
  node_memory.cpp
  nodes.cpp
  probe.cpp
  settings.cpp)
