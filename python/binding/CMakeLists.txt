find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_ROOT)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN shuttle
  probe.cpp)
shuttle_compile_together(_native calls
  arguments.cpp balance.cpp block_reuse.cpp call_scope.cpp calls.cpp engine.cpp errors.cpp hook.cpp module.cpp
  open_call.cpp pool.cpp results.cpp torch_heap.cpp torch_tensors.cpp)
target_link_libraries(_native PRIVATE shuttle::shuttle)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
# PyTorch has its own CUDA runtime; the copy linked in here must stay out of its way.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
shuttle_warnings(_native)
install(TARGETS _native LIBRARY DESTINATION shuttle_ep COMPONENT python)
