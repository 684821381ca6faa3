# Mistakes that the schedules must catch, or their passing would mean nothing.

# A signal before its data.
deliberate_break(slot_published_before_its_row protocol/dispatch/scatterer.hpp
  "mover_.flush();" "if (!BROKEN) mover_.flush();")
deliberate_break(chunk_sent_before_its_sums protocol/combine/gatherer.hpp
  "mover_.flush();" "if (!BROKEN) mover_.flush();")
deliberate_break(signal_without_release protocol/atomics.hpp
  "store(value, order::memory_order_release)"
  "store(value, BROKEN ? order::memory_order_relaxed : order::memory_order_release)")
deliberate_break(bell_counts_only_the_cover protocol/low_latency/shipping.hpp
  "signalled = !context.eager()" "signalled = !context.eager() && !BROKEN")

# A credit too early.
deliberate_break(slot_freed_before_it_is_read protocol/dispatch/receiver.hpp
  "mover_.flush();" "if (!BROKEN) mover_.flush();")
deliberate_break(slot_taken_a_lap_early protocol/window.hpp
  "reached(lap_stamp(index) - 1)" "reached(lap_stamp(index) - (BROKEN ? 2 : 1))")
deliberate_break(chunk_credited_by_its_first_reader protocol/network/link.hpp
  "if (done.arrive() + 1 < slots_in(chunk)) return false;"
  "const int earlier = done.arrive();
   if (BROKEN && kSide == Side::kIn && earlier + 1 == slots_in(chunk)) done.write(0);
   if (BROKEN && kSide == Side::kIn) return earlier == 0;
   if (earlier + 1 < slots_in(chunk)) return false;")
deliberate_break(command_posted_without_room protocol/network/port.hpp
  "if (!state.taken.reached(count) &&" "if (!BROKEN && !state.taken.reached(count) &&")

# A stale epoch accepted.
deliberate_break(stale_send_accepted protocol/call.hpp
  "sent[context.place_of(from)].reached(epoch_)"
  "sent[context.place_of(from)].reached(epoch_ - (BROKEN && epoch_ > 1))")
deliberate_break(stale_done_accepted protocol/completion.hpp
  "done[place].reached(call.epoch())" "done[place].reached(call.epoch() - BROKEN)")
deliberate_break(stale_slot_accepted protocol/transfer.hpp
  "state.stamp +=" "if (!BROKEN) state.stamp +=")

# A staging area reused too soon. The first two take three areas in turn, and not four.
deliberate_break(area_reused_too_soon protocol/context.hpp
  "(epoch % kAreas) * area_bytes" "(epoch % (kAreas - BROKEN)) * area_bytes")
deliberate_break(dock_area_reused_too_soon protocol/network/dock.hpp
  "areas_ + turn(epoch) *" "areas_ + (BROKEN ? static_cast<int>(epoch % 3) : turn(epoch)) *")
deliberate_break(outbox_reused_too_soon protocol/low_latency/combine_send.hpp
  "slot_ = first_;" "slot_ = first_; if (BROKEN) return true;")

# A rank that has made fewer calls rejoins at the wrong one.
deliberate_break(rejoin_point_of_another_rejoin_used protocol/rejoin.hpp
  "static_cast<std::uint16_t>(word) != state.rejoins"
  "(!BROKEN && static_cast<std::uint16_t>(word) != state.rejoins)")
deliberate_break(rejoin_point_overtaken_by_the_barrier protocol/rejoin.hpp
  "|| !crossed) return;" "|| !crossed || BROKEN) return;")

# Only a stopped rank shows these.
deliberate_break(abandoned_input_summed protocol/combine/collector.hpp
  "if (leads(team)) full_fence();" "if (BROKEN) return true; if (leads(team)) full_fence();")
deliberate_break(stale_brief_accepted protocol/low_latency/muster.hpp
  "if (call.brief(peer).epoch !=" "if (!BROKEN && call.brief(peer).epoch !=")
deliberate_break(unmasked_ranks_area_reused_too_soon protocol/low_latency/muster.hpp
  "if (call.epoch() <= 2)" "if (BROKEN || call.epoch() <= 2)")
deliberate_break(cover_not_withdrawn protocol/low_latency/shipping.hpp
  "call.cover_for(target).brief.epoch = 0;" "if (!BROKEN) call.cover_for(target).brief.epoch = 0;")
deliberate_break(cover_not_fenced protocol/low_latency/shipping.hpp
  "/*fenced=*/context.masking()" "context.masking() && !BROKEN")
deliberate_break(only_one_roles_wait_named protocol/worker.hpp
  "if (step.kind == Step::Kind::kStarved) awaited"
  "if (BROKEN && awaited.any()) return; if (step.kind == Step::Kind::kStarved) awaited")
