from sparkgap.node.guard import GIB, SAMPLE_S, Guard


def first_kill(gibs, floor=2.5):
    guard = Guard(floor_gib=floor, hold_s=1, hard_gib=1)
    verdicts = [guard.check(int(gib * GIB), index * SAMPLE_S) for index, gib in enumerate(gibs)]
    return next((index for index, verdict in enumerate(verdicts) if verdict), None), guard


def test_the_hard_floor_kills_at_once():
    assert first_kill([5, 0.9, 5])[0] == 1


def test_the_floor_kills_after_the_hold_time():
    assert first_kill([5, 2, 2, 2, 2, 2, 2])[0] == 5


def test_short_dips_are_counted_and_do_not_add_up():
    killed, guard = first_kill([2, 2, 2, 2, 3, 2, 1.5, 2, 2, 3])
    assert (killed, guard.dips, guard.low_water) == (None, 2, 1.5 * GIB)


def test_a_floor_of_zero_turns_it_off():
    assert first_kill([0.1] * 10, floor=0)[0] is None
