"""Waiting for an actor that may be dead or frozen.

Silence is counted in ticks, not by the clock, so a driver that was suspended writes nobody off.
"""

import asyncio
from collections.abc import Awaitable
from typing import Any

TICK_SECONDS = 1.0
FROZEN_WORKER_TICKS = 16

Actor = Any
"""A handle of Ray's."""


class Unresponsive(Exception):
    pass


async def done_within(future: asyncio.Future[Any], ticks: int) -> bool:
    for _ in range(ticks):
        await asyncio.wait([future], timeout=TICK_SECONDS)
        if future.done():
            return True
    return False


async def answers(actor: Actor, ticks: int) -> bool:
    """Whether the actor answers a ping in that time. One that is restarting is asked again."""
    ping = None
    for _ in range(ticks):
        ping = ping or asyncio.ensure_future(actor.ping.remote())
        if await done_within(ping, 1):
            if ping.exception() is None:
                return True
            ping = None
            await asyncio.sleep(TICK_SECONDS)
    return False


async def while_alive(actor: Actor, call: Awaitable[Any]) -> Any:
    """The call's value, however long it takes. Ray would wait for ever for a frozen actor."""
    future = asyncio.ensure_future(call)
    while not await done_within(future, 1):
        alive = asyncio.ensure_future(answers(actor, FROZEN_WORKER_TICKS))
        try:
            await asyncio.wait([future, alive], return_when=asyncio.FIRST_COMPLETED)
            if not future.done() and not alive.result():
                raise Unresponsive("it stopped answering")
        finally:
            alive.cancel()
    return future.result()
