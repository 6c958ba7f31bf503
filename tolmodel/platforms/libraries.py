"""What each library's own kernels do."""

# torch shares a whole-tensor sum of more terms among its threads (at::internal::GRAIN_SIZE).
GRAIN_SIZE = 32768
# Its CPU sum is a cascade of four levels, of which three add runs of at least this length. A row
# may be dealt to four unrolled sums, each of 4 to 16 vector lanes (ATen/native/cpu/SumKernel.cpp).
CASCADE_RUN, UNROLLED, FEWEST_LANES, MOST_LANES = 16, 4, 4, 16
# The products that torch runs as TF32 unless told otherwise (its notes on CUDA semantics).
TF32_BY_DEFAULT = frozenset({"conv"})
