"""The processors' features that `requires` can name, whether or not this machine has them."""

_MACHINES = "x86_64 i686 aarch64 armv7l armv8l ppc64 ppc64le s390x riscv64 loongarch64"
_X86 = """
    fpu tsc cx8 cx16 cmov mmx mmxext fxsr sse sse2 sse3 pni ssse3 sse4_1 sse4_2 sse4.1 sse4.2 sse4a
    3dnow 3dnowext 3dnowprefetch popcnt abm lzcnt bmi1 bmi2 tbm adx movbe fma fma4 xop f16c aes vaes
    pclmulqdq vpclmulqdq gfni sha_ni sha512 sm3 sm4 rdrand rdseed rdtscp rdpid rdpru erms fsrm hle
    rtm clflush clflushopt clwb clzero cldemote movdiri movdir64b enqcmd serialize waitpkg tsxldtrk
    xsave xsaveopt xsavec xsaves fsgsbase pku lahf_lm constant_tsc nonstop_tsc hypervisor ht lm apx
    avx avx2 avx_vnni avx_vnni_int8 avx_vnni_int16 avx_ifma avx_ne_convert avx10 avx10_1 avx10_2
    avx512f avx512cd avx512dq avx512bw avx512vl avx512er avx512pf avx512ifma avx512vbmi avx512_vbmi2
    avx512_vnni avx512_bitalg avx512_vpopcntdq avx512_bf16 avx512_fp16 avx512_vp2intersect
    avx512_4vnniw avx512_4fmaps amx_tile amx_int8 amx_bf16 amx_fp16 amx_complex amx_fp8 amx_tf32
"""
_ARM = """
    fp asimd neon half vfp vfpv3 vfpv4 idiva idivt evtstrm pmull sha1 sha2 sha3 crc32 atomics fphp
    asimdhp asimdrdm asimddp asimdfhm cpuid jscvt fcma lrcpc ilrcpc lrcpc3 dcpop dcpodp dit uscat
    flagm flagm2 ssbs sb paca pacg frint i8mm bf16 ebf16 dgh rng bti mte mte3 ecv afp rpres wfxt
    cssc rprfm mops hbc lse128 fpmr lut faminmax f8cvt f8fma f8dp2 f8dp4 f8e4m3 f8e5m2 sve sve2
    sve2p1 sveaes svepmull svebitperm svesha3 svesm4 svei8mm svef32mm svef64mm svebf16 sveebf16
    sveb16b16 sme sme2 sme2p1 smei16i64 smef64f64 smei8i32 smef16f32 smeb16f32 smef32f32 smefa64
    smei16i32 smebi32i32 smeb16b16 smef16f16 dotprod fp16 fp16fml
"""
_RISCV = """
    rvv zfh zfhmin zfa zfbfmin zba zbb zbc zbs zicond zvfh zvfhmin zvfbfmin zvfbfwma zvbb zvbc zvkb
    zve32x zve32f zve64x zve64f zve64d
"""
_LOONGARCH = "lsx lasx"


def spellings(flag: str) -> set[str]:
    """A flag as Linux writes it, and as compilers do."""
    joined = flag.replace("_", "") if flag.startswith("avx") else flag
    return {flag, joined, flag.replace("_", "-") if flag.startswith("amx") else flag}


CPU_FEATURES = frozenset(
    name
    for flag in f"{_MACHINES} {_X86} {_ARM} {_RISCV} {_LOONGARCH}".split()
    for name in spellings(flag)
)
