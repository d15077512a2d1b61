"""Measures a release build in scenarios that a load generator does not cover. It needs Linux.

    pip install ./clients/python h2
    python benches/scenarios [NAME ...]

With no names it lists them. BINARY names another `baton` binary.
"""

import sys

import adapters
import decoding
import limits
import neighbours
import pages
import serving
import simulation
import soak

scenarios = {
    scenario.__name__: scenario
    for group in (serving, decoding, limits, neighbours, pages, adapters, simulation, soak)
    for scenario in group.SCENARIOS
}
if not sys.argv[1:] or not set(sys.argv[1:]) <= scenarios.keys():
    sys.exit("\n".join(f"{name:14} {scenario.__doc__}" for name, scenario in scenarios.items()))
for name in sys.argv[1:]:
    print(f"# {name}: {scenarios[name].__doc__}", flush=True)
    scenarios[name]()
    sys.stdout.flush()
