"""Telling a CUDA source's device code from its host code, with no compiler."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.backends.cuda.declarations import Sources
from workers.backends.cuda.device_code import without_host_code

KERNEL = "__global__ void k(Pair *y) { y->a = Box<real>::of(twice(SIZE), RED, cg::n); }"
NEEDED = [
    "constexpr int SIZE = 1'024;",
    "typedef float real;",
    "typedef struct { int a, b; } Pair;",
    "enum { RED, GREEN };",
    "namespace cg = cooperative_groups;",
    "using namespace nvcuda;",
    "constexpr int twice(int n) { return 2 * n; }",
    "template <class T = int, int N = 2> struct __align__(8) Box { static constexpr int of = N; };",
    "BOTH inline Pair operator+(Pair a, Pair) { return a; }",
    'template <int N = 3> __device__ void say() { printf("} // \\" {"); }',
    "__constant__ int table[2] = {1, 2};",
    "MAKE(sum)",
]
UNNEEDED = [
    "int main() { auto f = [] __device__(int) {}; k<<<1, 1>>>(0); return '}'; }",
    "cublasHandle_t handle;",
    "static std::vector<int> sizes{1, 2};",
    "void check(cudaError_t error) {\n  throw error;\n};",
    "template <class T, int N = 4> void launch(T *x = nullptr) { if (x) {} }",
    "struct Timer { Timer() : begun(now()) {} long begun; };",
    "using namespace at;",
    "BIND(first, torch::kHalf)",
    "PYBIND11_MODULE(NAME, m) { m.def(); }",
    "__global__ void __launch_bounds__(32) other(int *x) { *x = 1; }",
]
MACROS = """#define BOTH __host__ \\
    __device__
#define MAKE(name) __device__ void name() {}
/* { */ // __global__ {
"""


def device_code(text):
    return without_host_code({"k.cu": text.encode()}, ["k"], [])[0]["k.cu"].decode()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.permutations([KERNEL, *NEEDED, *UNNEEDED]),
    st.sampled_from(["{}", "namespace a::b {{\n{}\n}}", 'extern "C" {{\n{}\n}}']),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
)
def test_only_what_the_kernel_needs_is_left_and_on_its_own_line(parts, scope, newline, mark):
    def text(kept):
        lines = (part if part in kept else "\n" * part.count("\n") for part in parts)
        return (mark + MACROS + scope.format("\n".join(lines)) + "\nint last;").replace(
            "\n", newline
        )

    def bare(code):
        return [line.strip("; \r") for line in code.split("\n")][:-1]

    assert bare(device_code(text(parts))) == bare(text([KERNEL, *NEEDED]))


@pytest.mark.parametrize(
    ("value", "is_kept"), [("1", False), ("std::min(1, 2)", True), ("A", True)]
)
def test_a_slow_standard_header_is_kept_only_for_device_code(value, is_kept):
    head = "#include <algorithm>\n#define A std::min(1, 2)\nint host() { return A; }\n"
    code = device_code(f"{head}__global__ void k(int *y) {{ *y = {value}; }}")
    assert ("<algorithm>" in code) == is_kept


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([*"{}()[];\"'\\\n #", "/*", "//", "__global__", "k", "A", "é"])))
def test_any_text_is_split_to_its_end(pieces):
    text = "".join(pieces).encode()
    sources = Sources({"k.cu": text})
    assert sources.only("k.cu", set(sources.declarations)).encode("latin-1") == text
    assert sources.only("k.cu", set()).count("\n") == text.count(b"\n")


@pytest.mark.extras
def test_the_host_part_of_an_extension_launches_as_nvcc_does():
    pytest.importorskip("torch")
    from workers.backends.torch.extension_split import Parts

    source = b"""#define GO(t) a::sum_##t<(N + 1), B<2>> \\
        <<<g, min(n, 4)>>>(x)
        namespace { template <class T> static __global__ void k(T *x) { *x = threadIdx.x; } }
        void f() { k<<<1, 2>>>(y); }  // k<<<"""
    parts = Parts("k.cu", source, is_alone=True)
    host = " ".join(parts.host().decode().split())
    assert (
        "PushCallConfiguration(g, min(n, 4)) ? (void)0 : a::sum_##t<(N + 1), B<2>> \\ (x)" in host
    )
    assert "unnamed { template <class T> void k(T *x) ; }" in host
    device = parts.device(["void unnamed::k<int>(int*)", "at::empty(long)"]).decode()
    assert device.endswith("\ntemplate __global__ void unnamed::k<int>(int*);\n")
    assert "f()" not in device
