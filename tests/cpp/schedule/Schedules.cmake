# The seeded scheduler. It runs the library's own stages and tasks.

# Mistakes that the schedules must catch, or their passing would mean nothing. Each has a
# SHUTTLE_FAULT marker in src/.
set(faults
  # A signal before its data.
  slot_published_before_its_row
  slot_published_before_its_fp8_row
  batch_published_before_its_rows
  chunk_sent_before_its_sums
  row_sent_before_its_counter
  signal_without_release
  # One signal for a whole call: on a port that orders none, and on one that needs a fence.
  signal_counts_only_the_header
  only_signal_not_fenced
  # A credit too early.
  slot_freed_before_it_is_read
  slot_taken_a_lap_early
  slot_freed_by_one_puller
  batch_awaits_only_its_first_credit
  term_freed_before_it_is_relayed
  chunk_credited_by_its_first_reader
  command_posted_without_room
  # A stale epoch accepted.
  stale_send_accepted
  stale_done_accepted
  stale_slot_accepted
  last_calls_terms_counted
  # Two warps at one piece of work.
  gradient_added_by_several_warps
  # A plan that drops rows exchanges its counts twice.
  second_exchange_in_the_same_epoch
  only_the_full_rank_plans_again
  # A balance plan: a row's replica, a replica's slot, and the next call's epoch.
  places_counted_for_each_rank
  slots_in_the_order_of_choice
  balance_keeps_its_epoch
  # A buffer reused too soon. The first two take three staging buffers in turn, and not four.
  staging_reused_too_soon
  rdma_staging_reused_too_soon
  send_buffer_reused_too_soon
  send_buffer_not_freed_after_the_gate
  # A rank that has made fewer calls rejoins at the wrong one.
  point_of_another_rejoin_used
  barrier_overtakes_rejoin_point
  # Only a stopped rank shows these.
  abandoned_input_summed
  stale_packed_header_accepted
  staging_reused_after_unmasking
  net_header_not_withdrawn
  net_header_not_fenced
  only_one_roles_wait_named)
list(JOIN faults "\",\"" fault_names)

# The definitions change types and inline functions, so nothing may be linked from the library.
add_library(scheduled_library OBJECT)
shuttle_compile_together(scheduled_library scheduled_cpu
  ${PROJECT_SOURCE_DIR}/src/backend/cpu/executor.cpp
  ${PROJECT_SOURCE_DIR}/src/backend/cpu/encode.cpp
  ${PROJECT_SOURCE_DIR}/src/backend/cpu/sum.cpp)
shuttle_compile_together(scheduled_library scheduled_runtime
  ${PROJECT_SOURCE_DIR}/src/memory/host_memory.cpp
  ${PROJECT_SOURCE_DIR}/src/memory/host_pages.cpp
  ${PROJECT_SOURCE_DIR}/src/runtime/health/messages.cpp
  ${PROJECT_SOURCE_DIR}/src/runtime/heap.cpp
  ${PROJECT_SOURCE_DIR}/src/common/environment.cpp
  ${PROJECT_SOURCE_DIR}/src/runtime/setup/footprint.cpp
  ${PROJECT_SOURCE_DIR}/src/runtime/setup/network_settings.cpp)
shuttle_compile_together(scheduled_library scheduled_calls
  ${PROJECT_SOURCE_DIR}/src/runtime/calls/balance_args.cpp
  ${PROJECT_SOURCE_DIR}/src/runtime/calls/low_latency_args.cpp
  ${PROJECT_SOURCE_DIR}/src/runtime/calls/throughput_args.cpp)
set_target_properties(scheduled_library PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # Linted already.
target_include_directories(scheduled_library PUBLIC
  . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(scheduled_library PUBLIC
  SHUTTLE_TEST_FAULTS="schedule/faults.hpp"
  SHUTTLE_TEST_HOOKS="schedule/seams.hpp"
  SHUTTLE_TEST_LIMITS="schedule/limits.hpp"
  "SHUTTLE_FAULT_NAMES=\"${fault_names}\"")
target_link_libraries(scheduled_library PUBLIC Threads::Threads)
# More optimisation would take longer than it saves. A fortified longjmp cannot change stacks.
target_compile_options(scheduled_library PUBLIC -O1 -U_FORTIFY_SOURCE -ffp-contract=off)

add_executable(schedules
  schedule/blocks.cpp schedule/main.cpp schedule/scheduler.cpp
  support/balance_reference.cpp support/wire_formats.cpp)
target_link_libraries(schedules PRIVATE scheduled_library)
set_source_files_properties(schedule/blocks.cpp schedule/scheduler.cpp PROPERTIES
  COMPILE_OPTIONS -O2)
shuttle_warnings(schedules)

# A seed gives two schedules. The search for a fault ends at its first failure.
add_test(NAME schedules COMMAND schedules 1 5000)
set_tests_properties(schedules PROPERTIES TIMEOUT 300)
foreach(name ${faults})
  add_test(NAME ${name}_is_caught COMMAND schedules 1 30000 ${name})
  set_tests_properties(${name}_is_caught PROPERTIES
    PASS_REGULAR_EXPRESSION "seed [0-9]+ failed"
    TIMEOUT 300)
endforeach()
