"""Which rows `overflow="drop"` leaves out, counted one by one."""

import torch


def kept_ids(all_ids, experts, max_rows, expert_major=True, alignment=1):
    """The ids of all ranks' tokens, with -1 for those dropped. `max_rows` has one for each rank."""
    kept = all_ids.tolist()
    for rank, most in enumerate(max_rows):
        mine = [expert for expert in range(experts) if expert * len(max_rows) // experts == rank]
        row = 0
        for group in [[expert] for expert in mine] if expert_major else [mine]:
            for ids in kept:
                if set(ids) & set(group):
                    if row >= most - most % alignment:
                        ids[:] = [-1 if one in group else one for one in ids]
                    row += 1
            row += -row % alignment
    return torch.tensor(kept, device=all_ids.device)
