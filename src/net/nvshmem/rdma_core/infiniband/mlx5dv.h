// Stands in for rdma-core's header, so that a build does not need it. NVSHMEM's description of
// IBGDA's state takes only this type from it, and asserts the size of the struct that holds it.
#pragma once

struct mlx5_wqe_av {
  alignas(8) unsigned char bytes[48];
};
