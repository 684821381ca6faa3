shuttle_compile_together(shuttle health blame.cpp dump.cpp heartbeat.cpp messages.cpp watchdog.cpp)
