"""Pausing the garbage collector leaves the caller's own settings and garbage as they were."""

import pytest

FIRST_USE = """
import gc, weakref
import optimum_ext

class Cycle:
    pass

cycle = Cycle()
cycle.itself, alive = cycle, weakref.ref(cycle)
{before}
collections, frozen, enabled = [], gc.get_freeze_count() > 1000, gc.isenabled()
gc.callbacks.append(lambda phase, info: collections.append(phase))
optimum_ext.NeuronConfig
print(collections.count("start") <= 2, gc.isenabled() == enabled, (gc.get_freeze_count() > 1000) == frozen)
del cycle
gc.collect()
print((alive() is not None) == frozen)
"""


@pytest.mark.parametrize("before", ["", "gc.disable()", "gc.freeze()"])
def test_the_first_use_of_a_public_name_pauses_the_collector_and_restores_it(before, python):
    done = python("-c", FIRST_USE.format(before=before))
    assert done.stdout.split() == ["True"] * 4, done.stderr
