from virtualflow.core.protocol.audit import Statement, find_dispute


def statement(worker, kind="a", state="s", **fields):
    said = {"since": [0, 0, worker], "passed": [0, 0, 50 + worker], "fully_checked": False} | fields
    return Statement(worker=worker, kind=kind, state=state, **said)


def suspects(dispute):
    return [(suspect.worker, suspect.checksum) for suspect in dispute.suspects]


def test_workers_of_different_kinds_are_never_compared():
    others = statement(1, "b", "other", nodes={3: ("y", None)}, samples=[("y", None)])
    assert find_dispute([statement(0, nodes={3: ("x", None)}, samples=[("x", None)]), others], 9) is None


def test_a_node_with_two_results_goes_to_a_third_of_the_same_kind():
    pair = [statement(1, nodes={3: ("x", "GPU-1")}), statement(2, nodes={3: ("y", "GPU-2")})]
    dispute = find_dispute([statement(0, "b", passed=[0, 0, 0]), *pair, statement(3)], 9)
    assert (dispute.about, dispute.virtual_node, suspects(dispute)) == ("node", 3, [(1, "x"), (2, "y")])
    assert (dispute.third, dispute.passed, dispute.suspects[0].gpu) == (3, [0, 0, 51], "GPU-1")


def test_a_state_has_a_majority_only_among_more_than_two():
    odd = statement(0, state="odd", nodes={0: ("x", None)})
    three = find_dispute([odd, statement(1, nodes={0: ("y", None)}), statement(2)], 9)
    assert (three.about, three.majority, suspects(three)) == ("state", "s", [(0, "odd"), (2, "s")])
    two = find_dispute([odd, statement(1)], 9)
    assert (two.majority, two.third) == (None, None)


def test_samples_are_compared_over_all_devices_but_only_on_the_same_data():
    fine, mixed = [("x", "GPU-0")], [("x", "GPU-1"), ("y", "GPU-2")]
    dispute = find_dispute([statement(0, samples=fine), statement(1, samples=mixed)], 9)
    assert (suspects(dispute), dispute.suspects[0].gpu) == ([(1, "y"), (0, "x")], "GPU-2")
    assert find_dispute([statement(0, samples=fine), statement(1, samples=mixed, sample_data="other")], 9) is None
