"""The processes below a worker, which let a bad kernel cost one case and no more.

    Worker ── ServerClient ═ socket ═ ForkServer ═ socket ═ Child: build, inputs, launch, judge
                                      └ polls the child's shared state, journal and output

A worker has one server for each back end. All that must outlive a crash is outside the child:
finished results are in the journal, and the case, phase and deadline are in shared memory.
"""
