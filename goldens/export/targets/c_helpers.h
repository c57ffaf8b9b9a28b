/* Helpers for the generated C, one to a paragraph. The status bits are those of FAULTS in program.py. */

static ptrdiff_t net_checked(int64_t position, int64_t size, int32_t *status) {
  if (position >= 0 && position < size) return (ptrdiff_t)position;
  *status |= 1;
  return 0;
}

static int64_t net_div(int64_t a, int64_t b, int32_t *status) {
  if (b == 0) {
    *status |= 2;
    return 0;
  }
  return b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
}

static int64_t net_mod(int64_t a, int64_t b, int32_t *status) {
  return (int64_t)((uint64_t)a - (uint64_t)net_div(a, b, status) * (uint64_t)b);
}

/* C leaves the conversion undefined for NaN and for values out of range. */
static int64_t net_to_integer(double x) {
  return x > -0x1p63 && x < 0x1p63 ? (int64_t)x : INT64_MIN;
}

/* Adds x to the total, and the addition's rounding error to what was lost. */
static void net_accumulate(double *total, double *lost, double x) {
  double sum = *total + x, arrived = sum - *total;
  *lost += (*total - (sum - arrived)) + (x - arrived);
  *total = sum;
}

/* A tile of the product is summed in registers: NET_ROWS rows of NET_VECTORS vectors. */
#if defined(__GNUC__) && defined(__AVX512F__)
enum { NET_LANES = 16, NET_VECTORS = 4 };
#elif defined(__GNUC__) && defined(__AVX__)
enum { NET_LANES = 8, NET_VECTORS = 2 };
#elif defined(__GNUC__)
enum { NET_LANES = 4, NET_VECTORS = 2 };
#else
enum { NET_LANES = 1, NET_VECTORS = 4 };
#endif
enum { NET_ROWS = 6, NET_COLUMNS = NET_LANES * NET_VECTORS, NET_DEPTH = 128 };
#ifdef __GNUC__
typedef float net_vector __attribute__((vector_size(NET_LANES * sizeof(float))));
#else
typedef float net_vector;
#endif
#if defined(__GNUC__) && !defined(__clang__)
/* Under -std=c99 GCC would not fuse multiply and add, and under -O2 it would keep the tile in memory. */
__attribute__((optimize("O3", "fp-contract=fast")))
#endif
static void net_tile(float *tile, const float *const *rows, ptrdiff_t step, const float *panel, ptrdiff_t depth) {
  net_vector sums[NET_ROWS][NET_VECTORS];
  const net_vector zero = {0};
  for (int r = 0; r < NET_ROWS; r++)
    for (int v = 0; v < NET_VECTORS; v++) sums[r][v] = zero;
  for (ptrdiff_t k = 0; k < depth; k++)
    for (int v = 0; v < NET_VECTORS; v++) {
      net_vector right;
      memcpy(&right, panel + k * NET_COLUMNS + v * NET_LANES, sizeof right);
      for (int r = 0; r < NET_ROWS; r++) sums[r][v] += right * rows[r][k * step];
    }
  for (int r = 0; r < NET_ROWS; r++)
    for (int v = 0; v < NET_VECTORS; v++) {
      net_vector sum = sums[r][v];
      memcpy(tile + r * NET_COLUMNS + v * NET_LANES, &sum, sizeof sum);
    }
}

/* Dense product = a @ b, with each operand's row and column strides. Summing NET_DEPTH terms at a time keeps
   the panel of b in the cache, and keeps rounding errors from growing with the depth. */
static void net_matmul(float *restrict product, const float *a, ptrdiff_t a_row, ptrdiff_t a_column,
                       const float *b, ptrdiff_t b_row, ptrdiff_t b_column,
                       ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t depth) {
  union { net_vector aligned; float at[NET_DEPTH * NET_COLUMNS]; } panel;
  float tile[NET_ROWS * NET_COLUMNS];
  memset(product, 0, (size_t)(rows * columns) * sizeof(float));
  for (ptrdiff_t left = 0; left < columns; left += NET_COLUMNS) {
    ptrdiff_t width = columns - left < NET_COLUMNS ? columns - left : NET_COLUMNS;
    for (ptrdiff_t start = 0; start < depth; start += NET_DEPTH) {
      ptrdiff_t terms = depth - start < NET_DEPTH ? depth - start : NET_DEPTH;
      for (ptrdiff_t k = 0; k < terms; k++)
        for (ptrdiff_t c = 0; c < NET_COLUMNS; c++)
          panel.at[k * NET_COLUMNS + c] = c < width ? b[(start + k) * b_row + (left + c) * b_column] : 0;
      for (ptrdiff_t top = 0; top < rows; top += NET_ROWS) {
        ptrdiff_t height = rows - top < NET_ROWS ? rows - top : NET_ROWS;
        const float *sources[NET_ROWS];
        for (int r = 0; r < NET_ROWS; r++) sources[r] = a + (r < height ? top + r : top) * a_row + start * a_column;
        net_tile(tile, sources, a_column, panel.at, terms);
        for (ptrdiff_t r = 0; r < height; r++)
          for (ptrdiff_t c = 0; c < width; c++) product[(top + r) * columns + left + c] += tile[r * NET_COLUMNS + c];
      }
    }
  }
}
