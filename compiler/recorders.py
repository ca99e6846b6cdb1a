"""Adds to a CPU module the functions through which the runtime records calls once, and replays them.

An ordinary call checks and binds each argument again, which for a decoder's hundreds is a tenth of a step.
"""

import re
from collections.abc import Collection

from quiree.runtime.recordings import BEGIN, FINISH, ONLY_KERNELS, RECORD, REPLAY

_FUNCTION = re.compile(
    r"^  util\.func \w+ @(?P<symbol>\w+)\((?P<parameters>[^)]*)\).*\n(?P<body>(?:   .*\n|  \^.*\n)*)  \}\n",
    re.MULTILINE,
)
_MEMOIZED = re.compile(r"util\.call @(\w+)\(\) .*\n +util\.global\.store %\w+, @(\w+) : !hal\.command_buffer")
_SUBMISSION = re.compile(
    r" +hal\.device\.queue\.execute\.indirect.* commands\(%(\w+)\) bindings\(\[\n((?: +\(.*\n)*)"
)
_WHOLE_BUFFER = re.compile(r"\((%\w+) : !hal\.buffer\)\[%c0, ")
_SLOT = re.compile(r"\(%c(\d+) : index\)\[")
_OWN_COMMANDS = re.compile(r"^.*(hal\.command_buffer\.(create|finalize)|util\.return).*\n", re.MULTILINE)
_DISPATCHED = re.compile(r"function\((?:@\w+::)+@(\w+)\)")
_REFLECTION = "iree.reflection = {"

_SHARED = f"""
  util.func public @{BEGIN}() -> !hal.command_buffer {{
    %any = arith.constant -1 : i64
    %device = util.global.load immutable @__device_0 : !hal.device
    %cmd = hal.command_buffer.create device(%device : !hal.device) mode("None")
        categories("Transfer|Dispatch") affinity(%any) : !hal.command_buffer
    util.return %cmd : !hal.command_buffer
  }}
  util.func public @{FINISH}(%cmd: !hal.command_buffer) {{
    hal.command_buffer.finalize<%cmd : !hal.command_buffer>
    util.return
  }}
  util.func public @{REPLAY}(%cmd: !hal.command_buffer) {{
    %any = arith.constant -1 : i64
    %forever = arith.constant -1 : i32
    %now = util.null : !hal.fence
    %device = util.global.load immutable @__device_0 : !hal.device
    %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
    hal.device.queue.execute<%device : !hal.device> affinity(%any) wait(%now) signal(%done)
        commands(%cmd) flags("None")
    %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
    util.status.check_ok %status, "failed to wait on timepoint"
    util.return
  }}
"""


def with_recorders(text: str, kernels: Collection[str]) -> str:
    """Takes and gives a module in IREE's `hal` phase. Only a function that is one submission gets one."""
    bodies = {function["symbol"]: function["body"] for function in _FUNCTION.finditer(text)}
    memoized = {variable: bodies[maker] for maker, variable in _MEMOIZED.findall(text)}

    def extend(function: re.Match[str]) -> str:
        body = function["body"]
        submission = _SUBMISSION.search(body)
        if not submission or body.count("hal.device.queue.") > 1 or "^bb" in body or "util.call" in body:
            return function[0]
        commands, slots = memoized.get(submission[1], ""), _WHOLE_BUFFER.findall(submission[2])
        if "%cmd = " not in commands or len(slots) != submission[2].count("\n"):
            return function[0]
        recorder = _recorder(function, body[: submission.start()], commands, slots)
        if set(_DISPATCHED.findall(commands)) <= set(kernels):
            return function[0].replace(_REFLECTION, f'{_REFLECTION}{ONLY_KERNELS} = "1", ', 1) + recorder
        return function[0] + recorder

    extended = _FUNCTION.sub(extend, text)
    if f"@{RECORD}" not in extended:
        return text
    return f"{extended[: extended.rindex('}')]}{_SHARED}}}\n"


def _recorder(function: re.Match[str], checks: str, commands: str, slots: list[str]) -> str:
    """It takes the function's arguments and a command buffer, and adds the commands with their buffers."""
    bound = _SLOT.sub(r"(%slot\1 : !hal.buffer)[", _OWN_COMMANDS.sub("", commands))
    buffers = "".join(f", %slot{number}: !hal.buffer" for number in range(len(slots)))
    return f"""
  util.func private @_commands_{function["symbol"]}(%cmd: !hal.command_buffer{buffers}) {{
{bound}    util.return
  }}
  util.func public @{RECORD}{function["symbol"]}({function["parameters"]}, %cmd: !hal.command_buffer) {{
{checks}    util.call @_commands_{function["symbol"]}({", ".join(["%cmd", *slots])})
        : (!hal.command_buffer{", !hal.buffer" * len(slots)}) -> ()
    util.return
  }}
"""
