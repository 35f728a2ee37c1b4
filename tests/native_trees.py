"""C kernels that clamp at `TOP`, each of which gets that number by another route.

Each is a shell script that writes its files, and its keys. The script is run with TOP=6, which is
right, and may be run again with another. `$HERE` is the absolute path of its folder.
"""

import json
import os
import shutil
import subprocess

import pytest

from tests.suite_files import FEW_CASES, write_suite

RELU6 = """void relu6(const float *x, float *y, long n) {
    for (long i = 0; i < n; i++) y[i] = x[i] < 0 ? 0 : x[i] > TOP ? TOP : x[i];
}"""
FUNCTIONS = r"""
set -e
kernel() { printf '%s\n' "$@" "$RELU6" > k.c; }
header() { mkdir -p "$(dirname "$1")"; echo "#define TOP ${2:-$TOP}" > "$1"; }
calling() { kernel "float $NAME(void);" "#define TOP $NAME()"; }
object() { echo "float $NAME(void) { return ${1:-$TOP}; }" | cc -fPIC -c -x c - -o top.o; }
archive() { object $2; mkdir -p "$(dirname "$1")"; ar rcs "$1" top.o; }
shared() { object; mkdir -p "$(dirname "$1")"; cc -shared top.o -o "$@"; }
changed() { [ "$TOP" != 6 ]; }
optional() { kernel "#if __has_include($1)" '#define TOP 7' '#else' '#define TOP 6' '#endif'; }
embedding() {
    kernel "__asm__(\".data\\nlimit: .incbin \\\"$1\\\"\\n.text\");" \
        'extern const char limit[] __attribute__((visibility("hidden")));' \
        '#define TOP (limit[0] - 48)'
}
"""
INCLUDING = """kernel '#include "top.h"';"""
INDIRECT = """
    shared lib/lib$NAME.so.1.2 -Wl,-soname,lib$NAME.so.1; ln -sf lib$NAME.so.1.2 lib/lib$NAME.so.1
    echo "float $NAME(void); float outer(void) { return $NAME(); }" > outer.c
    changed || cc -shared -fPIC outer.c lib/lib$NAME.so.1 '-Wl,-rpath,$ORIGIN' -o lib/libouter.so
    kernel 'float outer(void);' '#define TOP outer()'
"""

STAYING = {
    "library_path": ("calling; archive ../libraries/lib$NAME.a", {"libraries": ["$NAME"]}),
    "loader_path": ("calling; shared ../libraries/lib$NAME.so", {"libraries": ["$NAME"]}),
    "inside_wl": (
        "calling; archive libtop.a",
        {"flags": ["-Wl,--whole-archive,$HERE/libtop.a,--no-whole-archive"]},
    ),
    "earlier_library": (
        "calling; if changed; then archive a/libtop.a; else mkdir a; archive b/libtop.a; fi",
        {"flags": ["-L$HERE/a", "-L$HERE/b", "-ltop"]},
    ),
    "thin_archive": (
        "calling; object; changed || ar rcsT libtop.a top.o",
        {"libraries": ["$HERE/libtop.a"]},
    ),
    "linker_script": (
        'calling; archive real.a; changed || echo "INPUT($HERE/real.a)" > libtop.so',
        {"flags": ["-L$HERE", "-ltop"]},
    ),
    "indirect_library": (INDIRECT, {"libraries": ["$HERE/lib/libouter.so"]}),
    "earlier_header": (
        f"{INCLUDING} if changed; then header a/top.h; else mkdir a; header b/top.h; fi",
        {"include_dirs": ["$HERE/a", "$HERE/b"]},
    ),
    "new_folder": (
        f"{INCLUDING} if changed; then header a/top.h; else header b/top.h; fi",
        {"flags": ["-I$HERE/a", "-I$HERE/b"]},
    ),
    "cpath": ('kernel "#include <$NAME.h>"; header ../headers/$NAME.h', {}),
    "same_size_and_time": (
        f"{INCLUDING} header a/top.h; touch -d 2020-01-01 a/top.h",
        {"include_dirs": ["$HERE/a"]},
    ),
    "repointed_link": (
        f"{INCLUDING} header v$TOP/top.h; ln -sfn v$TOP a",
        {"include_dirs": ["$HERE/a"]},
    ),
    "system_header_with_mmd": (
        f"{INCLUDING} header a/top.h",
        {"flags": ["-MMD", "-isystem", "$HERE/a"]},
    ),
    "tested_header": (
        "optional '<fast.h>'; if changed; then touch a/fast.h; else mkdir a; fi",
        {"include_dirs": ["$HERE/a"]},
    ),
    "incbin": ("embedding $HERE/top.bin; echo $TOP > top.bin", {}),
    "response_file": ("kernel; echo -DTOP=$TOP > flags", {"flags": ["@$HERE/flags"]}),
    "nested_response_file": (
        "kernel; changed || echo @$HERE/inner > flags; echo -DTOP=$TOP > inner",
        {"flags": ["@$HERE/flags"]},
    ),
    "wrapper_behind_a_launcher": (
        """kernel; printf '#!/bin/sh\\nexec cc -DTOP=%s "$@"\\n' $TOP > mycc; chmod +x mycc""",
        {"compiler": "env $HERE/mycc"},
    ),
    "wrapper_with_settings": (
        """kernel; echo -DTOP=$TOP > settings
        printf '#!/bin/sh\\nexec cc $(cat %s/settings) "$@"\\n' $HERE > mycc; chmod +x mycc""",
        {"compiler": "$HERE/mycc"},
    ),
}
"""These read files by absolute paths or through the environment, so no worker is sent those."""

TRAVELLING = {
    "idirafter": (f"{INCLUDING} header inc/top.h", {"flags": ["-idirafter", "$NAME/inc"]}),
    "wp": (f"{INCLUDING} header inc/top.h", {"flags": ["-Wp,-I$NAME/inc"]}),
    "imacros": ("kernel; header top.h", {"flags": ["-imacros", "$NAME/top.h"]}),
    "has_include": ("""optional '"fast.h"'; ! changed || touch fast.h""", {}),
    "computed_name": (
        "kernel '#define S(x) #x' '#define H(x) S(x/top.h)' '#include H(ARCH)'; header zen/top.h",
        {"defines": {"ARCH": "zen"}},
    ),
    "odd_directive": (r"""kernel '/* */ # /* */ inc\' 'lude "top.h"'; header top.h""", {}),
    "linked_folder": (
        """kernel '#include "../include/top.h"'; header real/include/top.h; header include/top.h 6
        mkdir -p real/src; mv k.c real/src; ln -sfn real/src src""",
        {"source": "$NAME/src/k.c"},
    ),
    "link_in_an_include": (
        """kernel '#include "link/../top.h"'; header real/top.h; header top.h 6
        mkdir -p real/empty; ln -sfn real/empty link""",
        {},
    ),
    "local_incbin": ("embedding $NAME/top.bin; echo $TOP > top.bin", {}),
    "local_response_file": (
        f"{INCLUDING} header inc/top.h; echo -I$NAME/inc > flags",
        {"flags": ["@$NAME/flags"]},
    ),
    "archive_inside_wl": (
        "calling; archive libtop.a",
        {"flags": ["-Wl,--whole-archive,$NAME/libtop.a,--no-whole-archive"]},
    ),
    "exact_library": ("calling; archive a/top.a", {"flags": ["-L$NAME/a", "-l:top.a"]}),
    "local_thin_archive": (
        "calling; object; changed || ar rcsT libtop.a top.o",
        {"libraries": ["$NAME/libtop.a"]},
    ),
    "soname": (
        "calling; shared libtop.so -Wl,-soname,lib$NAME.so.1",
        {"libraries": ["$NAME/libtop.so"]},
    ),
    "needed_library": (INDIRECT, {"libraries": ["$NAME/lib/libouter.so"]}),
    "needed_by_the_source": (
        f"{INDIRECT} cc -shared -fPIC k.c -Llib -louter '-Wl,-rpath,$ORIGIN/lib' -o libk.so",
        {"source": "$NAME/libk.so"},
    ),
}
"""All that these read is at relative paths."""


def write_trees(folder, trees, top, **defaults):
    """Writes the kernels' files and their suite."""
    kernels = {}
    for name, (script, keys) in trees.items():
        (here := folder / name).mkdir(parents=True, exist_ok=True)
        variables = {"TOP": str(top), "NAME": name, "HERE": str(here), "RELU6": RELU6}
        subprocess.run(
            ["sh", "-c", FUNCTIONS + script], cwd=here, env=os.environ | variables, check=True
        )
        text = json.dumps({"source": "$NAME/k.c"} | keys)
        kernels[name] = json.loads(text.replace("$NAME", name).replace("$HERE", str(here)))
    return write_suite(
        folder, kernels, **FEW_CASES | {"shapes": [[99]], "inputs": ["wide"]} | defaults
    )


def search_paths(folder):
    """The environment in which `STAYING` builds."""
    libraries = str(folder / "libraries")
    paths = {"CPATH": str(folder / "headers"), "LIBRARY_PATH": libraries}
    return os.environ | paths | {"LD_LIBRARY_PATH": libraries}


def statuses_of(finished):
    """Each kernel's one status, or its message if it did not build."""
    return {
        name: results[0]["message"] if results[0]["status"] == "error" else results[0]["status"]
        for name, results in finished.by_kernel().items()
    }


def mount_namespace():
    """The command that starts another in a mount namespace of its own, if this user may."""
    for command in (["unshare", "-m"], ["unshare", "-rm"]) if shutil.which("unshare") else ():
        if not subprocess.run([*command, "true"], capture_output=True).returncode:
            return command
    pytest.skip("optional: this user cannot make a mount namespace")
