/* What every program shares: the loop over its instructions, and matrix products.

   The vectors are the compiler's own, so one text serves AVX-512, AVX2, NEON and any other processor. */
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#elif defined(__AVX2__)
enum { LANES = 8, VECTORS = 2 };
#elif defined(__aarch64__)
enum { LANES = 4, VECTORS = 4 };
#else
enum { LANES = 4, VECTORS = 2 };
#endif
/* A tile of ROWS by PANEL sums fills the registers. A packed block of DEPTH by WIDTH stays in the second cache. */
enum { ROWS = 6, PANEL = LANES * VECTORS, DEPTH = 256, WIDTH = 256 };
enum { PLAIN, RELU, GATE };

typedef int64_t size;
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));
typedef float four __attribute__((vector_size(16), aligned(4)));
typedef int32_t order __attribute__((vector_size(16)));
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (order){__VA_ARGS__})
#endif

/* Each instruction is a function's address, a count of words, and those words. Gives whether an index was at fault. */
int tiller_run(const int64_t *at, const int64_t *end) {
  int fault = 0;
  for (; at < end; at += 2 + at[1]) fault |= ((int (*)(const int64_t *))(intptr_t)at[0])(at + 2);
  return fault;
}

int64_t tiller_scratch_bytes(void) { return 4 * DEPTH * (WIDTH + 8); }

typedef struct {
  float *at;
  size batch, row, column;
} matrix;

/* Where sums go: out = finish(sum + start). The gate has the layout of out. */
typedef struct {
  float *out;
  const float *start, *gate;
  size out_row, start_row, finish;
} target;

INLINE size least(size a, size b) { return a < b ? a : b; }

INLINE void put(const target *t, size i, size j, float sum) {
  if (t->start) sum += t->start[i * t->start_row + j];
  if (t->finish != PLAIN && (t->finish == RELU ? sum : t->gate[i * t->out_row + j]) <= 0) sum = 0;
  t->out[i * t->out_row + j] = sum;
}

INLINE void tile(int rows, int vectors, size depth, const float *a, size a_row, size a_step, const float *b,
                 size b_step, const target *to, size row, size column, size columns) {
  vector sums[ROWS][VECTORS];
  UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (vector){0};
  _Pragma("GCC unroll 2") for (size k = 0; k < depth; k++, a += a_step, b += b_step) {
    UNROLLED for (int i = 0; i < rows; i++) {
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += a[i * a_row] * *(const vector *)(b + j * LANES);
    }
  }
  const target t = *to;
  if (columns < vectors * LANES) {
    float spilled[ROWS][PANEL];
    UNROLLED for (int i = 0; i < rows; i++) {
      UNROLLED for (int j = 0; j < vectors; j++) *(vector *)&spilled[i][j * LANES] = sums[i][j];
    }
    _Pragma("GCC unroll 1") for (int i = 0; i < rows; i++) {
      for (size j = 0; j < columns; j++) put(&t, row + i, column + j, spilled[i][j]);
    }
    return;
  }
#define EACH UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++)
#define AT(base, stride) (*(vector *)((base) + (row + i) * (stride) + column + j * LANES))
  if (t.start) EACH sums[i][j] += AT(t.start, t.start_row);
  if (t.finish == RELU) EACH sums[i][j] = (vector)((mask)sums[i][j] & ~(sums[i][j] <= 0));
  if (t.finish == GATE) EACH sums[i][j] = (vector)((mask)sums[i][j] & ~(AT(t.gate, t.out_row) <= 0));
  EACH AT(t.out, t.out_row) = sums[i][j];
}

typedef void tile_function(size, const float *, size, size, const float *, size, const target *, size, size, size);
#define TILE(rows, name, vectors)                                                                                  \
  static void name##rows(size depth, const float *a, size a_row, size a_step, const float *b, size b_step,         \
                         const target *t, size row, size column, size columns) {                                   \
    tile(rows, vectors, depth, a, a_row, a_step, b, b_step, t, row, column, columns);                              \
  }
#define TILES(name, vectors) TILE(1, name, vectors) TILE(2, name, vectors) TILE(4, name, vectors) TILE(6, name, vectors)
TILES(narrow, 1)
TILES(half, VECTORS / 2)
TILES(wide, VECTORS)
static tile_function *const tiles[3][4] = {
    {narrow1, narrow2, narrow4, narrow6}, {half1, half2, half4, half6}, {wide1, wide2, wide4, wide6}};

/* Copies up to PANEL columns into rows of PANEL, padded with zeros. */
static void pack_panel(float *restrict to, const float *restrict b, size step, size column, size depth, size columns) {
  size done = 0;
  if (columns < PANEL) memset(to, 0, 4 * PANEL * depth);
  if (column == 1 && columns == PANEL) {
    for (size k = 0; k < depth; k++) memcpy(to + k * PANEL, b + k * step, 4 * PANEL);
    return;
  }
  if (step == 1) { /* A transposed matrix, as weights are: turn it in blocks of four by four. */
    for (; done + 4 <= columns; done += 4) {
      const float *from = b + done * column;
      size k = 0;
      for (; k + 4 <= depth; k += 4) {
        four p = *(const four *)(from + k), q = *(const four *)(from + column + k);
        four r = *(const four *)(from + 2 * column + k), s = *(const four *)(from + 3 * column + k);
        four low = PICK(p, q, 0, 4, 1, 5), high = PICK(p, q, 2, 6, 3, 7);
        four next_low = PICK(r, s, 0, 4, 1, 5), next_high = PICK(r, s, 2, 6, 3, 7);
        *(four *)(to + k * PANEL + done) = PICK(low, next_low, 0, 1, 4, 5);
        *(four *)(to + (k + 1) * PANEL + done) = PICK(low, next_low, 2, 3, 6, 7);
        *(four *)(to + (k + 2) * PANEL + done) = PICK(high, next_high, 0, 1, 4, 5);
        *(four *)(to + (k + 3) * PANEL + done) = PICK(high, next_high, 2, 3, 6, 7);
      }
      for (; k < depth; k++) for (size j = 0; j < 4; j++) to[k * PANEL + done + j] = from[j * column + k];
    }
  }
  for (; done < columns; done++) for (size k = 0; k < depth; k++) to[k * PANEL + done] = b[k * step + done * column];
}

/* One block, no deeper than DEPTH and no wider than WIDTH. */
static void block(size height, size width, size depth, matrix a, matrix b, const target *t, size first, float *scratch) {
  const int in_place = b.column == 1 && (height <= 2 * ROWS || b.row <= 64);
  float *strip = scratch + DEPTH * WIDTH;
  for (size j = 0; j < width; j += PANEL) {
    if (!in_place || width - j < PANEL)
      pack_panel(scratch + j * depth, b.at + j * b.column, b.row, b.column, depth, least(PANEL, width - j));
  }
  for (size i = 0, rows; i < height; i += rows) {
    const size left = height - i, kind = left >= 6 && left != 8 ? 3 : left >= 4 ? 2 : left >= 2;
    const float *from = a.at + i * a.row;
    size a_row = a.row, a_step = a.column;
    rows = kind ? 2 * kind : 1;
    if (a.row == 1 && a.column > 64 && width > 2 * PANEL && left >= 8) { /* Far-apart steps would evict each other. */
      for (size k = 0; k < depth; k++) memcpy(strip + 8 * k, from + k * a.column, 32);
      from = strip, a_step = 8;
    }
    for (size j = 0; j < width; j += PANEL) {
      const size columns = least(PANEL, width - j), is_packed = !in_place || columns < PANEL;
      tiles[columns <= LANES ? 0 : columns <= PANEL / 2 ? 1 : 2][kind](
          depth, from, a_row, a_step, is_packed ? scratch + j * depth : b.at + j, is_packed ? PANEL : b.row, t, i,
          first + j, columns);
    }
  }
}

/* With few rows or columns packing would not pay, so each sum runs along the depth. */
static void dot_products(size height, size width, size depth, matrix a, matrix b, const target *t) {
  const int by_rows = width < height;
  const size count = by_rows ? height : width, step = by_rows ? a.row : b.column;
  for (size fixed = 0; fixed < (by_rows ? width : height); fixed++) {
    const float *one = by_rows ? b.at + fixed * b.column : a.at + fixed * a.row, *many = by_rows ? a.at : b.at;
    for (size at = 0; at < count; at += 4) {
      const float *line[4];
      vector sums[4];
      four parts[4];
      size k = 0;
      UNROLLED for (int n = 0; n < 4; n++) line[n] = many + least(at + n, count - 1) * step, sums[n] = (vector){0};
      for (; k + LANES <= depth; k += LANES) {
        UNROLLED for (int n = 0; n < 4; n++) sums[n] += *(const vector *)(one + k) * *(const vector *)(line[n] + k);
      }
      UNROLLED for (int n = 0; n < 4; n++) {
        union { vector whole; four quarters[LANES / 4]; } split = {sums[n]};
        parts[n] = split.quarters[0];
        UNROLLED for (int q = 1; q < LANES / 4; q++) parts[n] += split.quarters[q];
      }
      const four low = PICK(parts[0], parts[1], 0, 4, 1, 5) + PICK(parts[0], parts[1], 2, 6, 3, 7);
      const four high = PICK(parts[2], parts[3], 0, 4, 1, 5) + PICK(parts[2], parts[3], 2, 6, 3, 7);
      four totals = PICK(low, high, 0, 1, 4, 5) + PICK(low, high, 2, 3, 6, 7);
      for (; k < depth; k++) totals += one[k] * (four){line[0][k], line[1][k], line[2][k], line[3][k]};
      for (size n = 0; n < least(4, count - at); n++) put(t, by_rows ? at + n : fixed, by_rows ? fixed : at + n, totals[n]);
    }
  }
}

INLINE matrix matrix_at(const int64_t *words) { return (matrix){(float *)(intptr_t)words[0], words[1], words[2], words[3]}; }

/* out = finish(a b + bias) for each of a batch. The columns of out and of bias are adjacent. */
int tiller_product(const int64_t *words) {
  const size batch = words[0], height = words[1], width = words[2], depth = words[3], finish = words[4];
  const matrix out = matrix_at(words + 5), bias = matrix_at(words + 17), gate = matrix_at(words + 21);
  float *scratch = (float *)(intptr_t)words[25];
  for (size n = 0; n < batch; n++) {
    matrix a = matrix_at(words + 9), b = matrix_at(words + 13);
    const target whole = {out.at + n * out.batch, bias.at ? bias.at + n * bias.batch : 0,
                          gate.at ? gate.at + n * out.batch : 0, out.row, bias.row, finish};
    a.at += n * a.batch, b.at += n * b.batch;
    if (a.column == 1 && b.row == 1 && (height <= 4 || (width <= 3 && depth >= 2 * LANES))) {
      dot_products(height, width, depth, a, b, &whole);
      continue;
    }
    for (size j = 0; j < width; j += WIDTH) {
      for (size k = 0; k < depth; k += DEPTH) {
        target t = whole;
        matrix left = a, right = b;
        if (k) t.start = t.out, t.start_row = t.out_row;
        if (k + DEPTH < depth) t.finish = PLAIN;
        left.at += k * a.column, right.at += k * b.row + j * b.column;
        block(height, least(WIDTH, width - j), least(DEPTH, depth - k), left, right, &t, j, scratch);
      }
    }
  }
  return 0;
}
