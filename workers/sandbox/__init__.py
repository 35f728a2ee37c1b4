"""The processes below a worker, which let a bad kernel cost one case and no more.

    Worker ── Host ═ socket ═ server ═ socket ═ child: build, inputs, launch, judge
                              └ reads the child's board, journal and output

There is one server for each back end. It loads no user's code, so it is safe to fork from, and
it ends every process below it when its worker goes.
"""
