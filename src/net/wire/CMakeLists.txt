shuttle_port(wire port.cpp)
