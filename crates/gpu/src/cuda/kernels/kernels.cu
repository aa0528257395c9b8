// Every CUDA kernel. `tools/ptx.py` compiles this to `kernels.ptx`.

// clang-format off
#include "types.cuh"
#ifdef __CUDACC__
#include "hardware.cuh"
#else
#include "hardware.h"
#endif
#include "maths.cuh"
#include "tables.cuh"
#include "weights.cuh"
#include "cache.cuh"
#include "instruction.cuh"
#include "rows_attention.cuh"
#include "experts.cuh"
#include "rows.cuh"
#include "matmul.cuh"
#include "few_rows.cuh"
#include "tensor_cores.cuh"
#include "embed.cuh"
#include "attend.cuh"
#include "indexer.cuh"
#include "recurrent.cuh"
#include "shortlist.cuh"
// clang-format on

KERNEL(rows, THREADS, 2, u32, row_chain)
KERNEL(embed, THREADS, 1, EmbedParams, embed_rows)

KERNEL(one_row, THREADS, 2, MatmulParams, single_row<true, 0, 4>)
KERNEL(one_row_4bit, THREADS, 2, MatmulParams, single_row<true, 4, 4>)
KERNEL(one_row_float, THREADS, 2, MatmulParams, single_row<false, 0, 1>)
KERNEL(few_rows, THREADS, 3, MatmulParams, few_integer_rows)
KERNEL(few_rows_float, THREADS, 1, MatmulParams, float_rows)
KERNEL(some_rows_scaled, THREADS, 2, MatmulParams, some_rows<SCALED>)
KERNEL(some_rows_biased, THREADS, 2, MatmulParams, some_rows<BIASED>)
KERNEL(some_rows_halved, THREADS, 2, MatmulParams, some_rows<HALVED>)
KERNEL(many_rows_64_scaled, THREADS, 1, MatmulParams, many_rows<SCALED, 64>)
KERNEL(many_rows_64_biased, THREADS, 1, MatmulParams, many_rows<BIASED, 64>)
KERNEL(many_rows_64_halved, THREADS, 1, MatmulParams, many_rows<HALVED, 64>)
KERNEL(many_rows_128_scaled, THREADS, 1, MatmulParams, many_rows<SCALED, 128>)
KERNEL(many_rows_128_biased, THREADS, 1, MatmulParams, many_rows<BIASED, 128>)
KERNEL(many_rows_128_halved, THREADS, 1, MatmulParams, many_rows<HALVED, 128>)
KERNEL(sort, THREADS, 1, SortParams, sort_routes)

KERNEL(attend_64, 128, 3, AttendParams, attend<64>)
KERNEL(attend_128, 128, 2, AttendParams, attend<128>)
KERNEL(attend_256, 128, 2, AttendParams, attend<256>)
KERNEL(attend_512, 128, 2, AttendParams, attend<512>)
KERNEL(attend_latent, 128, 2, AttendParams, attend<512, true>)
KERNEL(indexer, THREADS, 1, IndexerParams, select_blocks)

KERNEL(convolve, THREADS, 1, ConvolveParams, convolve_rows)
KERNEL(scan_128, THREADS, 2, ScanParams, scan<128>)
KERNEL(scan_256, THREADS, 1, ScanParams, scan<256>)
KERNEL(shortlist, THREADS, 1, ShortlistParams, shortlist_rows)
