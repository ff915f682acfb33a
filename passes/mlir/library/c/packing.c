/* The steps of a recipe that compute. `kernels/late_packing.py` puts them together.
 *
 * Each names the Python that does the same to weights that are built in. */
#include "loading.h"

#include <math.h>
#include <string.h>

typedef float Vector __attribute__((vector_size(32), aligned(4)));
typedef uint32_t Bits __attribute__((may_alias));
enum { LANES = 8, INFINITE = 0x7f800000, LEAST_NORMAL = 0x800000, RUN = 256 };

#define EACH(i, count) for (int64_t i = 0; i < (count); i++)
#define IN_VECTORS _Pragma("clang loop vectorize_width(8) interleave_count(1) unroll(disable)")

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* The sizes of floats are in the order of these. */
static uint32_t size_bits(const float *value) { return *(const Bits *)value & 0x7fffffff; }

static uint32_t peak_bits(const float *values, int64_t count) {
  uint32_t peak = 0;
  EACH(i, count) peak = size_bits(values + i) > peak ? size_bits(values + i) : peak;
  return peak;
}

bool tilestep_are_finite(const float *values, int64_t count) {
  return peak_bits(values, count) < INFINITE;
}

/* Scales each filter, and then as `without_subnormals`. */
static bool clean(float *to, const float *from, const float *scales, int64_t filters, int64_t depth) {
  EACH(k, filters) {
    float scale = scales[k], *row = to + k * depth;
    EACH(i, depth) row[i] = from[k * depth + i] * scale;
    uint32_t peak = peak_bits(row, depth);
    if (peak >= INFINITE) return false;
    uint32_t limit = least(size_bits(&(float){from_bits(peak) * 0x1p-64f}), LEAST_NORMAL - 1);
    EACH(i, depth) row[i] = size_bits(row + i) <= limit ? 0 : row[i];
  }
  return true;
}

/* In the order of OPERATIONS in graph/late.py. */
static float apply(int64_t operation, float a, float b) {
  switch (operation) {
    case 1: return a + b;
    case 2: return a - b;
    case 3: return a * b;
    case 4: return a / b;
    case 5: return -a;
    case 6: return fabsf(a);
    case 7: return sqrtf(a);
    case 8: return 1 / sqrtf(a);
    case 9: return expf(a);
    case 10: return logf(a);
    case 11: return tanhf(a);
    default: return a;
  }
}

/* Each axis is its length and three strides. */
static void map(float *to, const float *a, const float *b, int64_t operation, int64_t rank,
                const int64_t *axis) {
  if (rank > 1)
    EACH(i, axis[0])
    map(to + i * axis[1], a + i * axis[2], b + i * axis[3], operation, rank - 1, axis + 4);
  else if (!operation) EACH(i, axis[0]) to[i * axis[1]] = a[i * axis[2]];
  else EACH(i, axis[0]) to[i * axis[1]] = apply(operation, a[i * axis[2]], b[i * axis[3]]);
}

typedef struct {
  int64_t extent, block, between, within; /* the last two are strides */
} Blocked;

typedef struct {
  Blocked g, k, c;
  int64_t taps, tap_stride;
} Blocks;

static int64_t offset_of(Blocked axis, int64_t i) {
  return i / axis.block * axis.between + i % axis.block * axis.within;
}

static inline void transpose(Vector rows[LANES]) {
  _Pragma("unroll") EACH(round, 3) {
    Vector old[LANES];
    memcpy(old, rows, sizeof old);
    _Pragma("unroll") EACH(i, LANES / 2) {
      rows[2 * i] = __builtin_shufflevector(old[i], old[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      rows[2 * i + 1] = __builtin_shufflevector(old[i], old[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
  }
}

/* As `in_blocks`, but it leaves the padding as it is. */
static void into_blocks(float *to, const float *from, Blocks shape) {
  int64_t depth = shape.c.extent * shape.taps, offsets[RUN];
  for (int64_t first = 0; first < depth; first += RUN) {
    int64_t count = least(RUN, depth - first);
    EACH(i, count) {
      int64_t c = (first + i) / shape.taps, tap = (first + i) % shape.taps;
      offsets[i] = offset_of(shape.c, c) + tap * shape.tap_stride;
    }
    EACH(g, shape.g.extent) for (int64_t k = 0, rows; k < shape.k.extent; k += rows) {
      rows = least(LANES, least(shape.k.extent - k, shape.k.block - k % shape.k.block));
      const float *source = from + (g * shape.k.extent + k) * depth + first;
      float *target = to + offset_of(shape.g, g) + offset_of(shape.k, k);
      int64_t i = 0;
      for (; rows == LANES && shape.k.within == 1 && i + LANES <= count; i += LANES) {
        Vector tile[LANES];
        _Pragma("unroll") EACH(j, LANES) tile[j] = *(const Vector *)(source + j * depth + i);
        transpose(tile);
        _Pragma("unroll") EACH(j, LANES) *(Vector *)(target + offsets[i + j]) = tile[j];
      }
      for (; i < count; i++)
        EACH(j, rows) target[offsets[i] + j * shape.k.within] = source[j * depth + i];
    }
  }
}

/* In each block, rows by taps times taps by `width`. */
static void transform(float *to, const float *from, const float *matrix, int64_t blocks,
                      int64_t rows, int64_t taps, int64_t width) {
  enum { VECTORS = 8, STRIP = VECTORS * LANES, PIECE = 8 * STRIP };
  EACH(block, blocks) for (int64_t first = 0; first < width; first += PIECE) EACH(row, rows) {
    float *target = to + (block * rows + row) * width;
    const float *source = from + block * taps * width, *factors = matrix + row * taps;
    int64_t i = first, end = least(width, first + PIECE);
    for (; i + STRIP <= end; i += STRIP) {
      Vector sums[VECTORS] = {0};
      EACH(tap, taps) if (factors[tap]) {
        const Vector *own = (const Vector *)(source + tap * width + i);
        _Pragma("unroll") EACH(j, VECTORS) sums[j] += factors[tap] * own[j];
      }
      _Pragma("unroll") EACH(j, VECTORS) ((Vector *)(target + i))[j] = sums[j];
    }
    for (; i < end; i++) {
      target[i] = 0;
      EACH(tap, taps) target[i] += factors[tap] * source[tap * width + i];
    }
  }
}

/* As `channel_weights`, repeated to fill `count`. `sums` has room for one filter. */
static void weigh_channels(float *to, const float *from, float *restrict sums, int64_t filters,
                           int64_t channels, int64_t taps, int64_t count) {
  int64_t depth = channels * taps;
  EACH(i, depth) sums[i] = 0;
  for (const float *row = from; row < from + filters * depth; row += depth) {
    float peak = from_bits(peak_bits(row, depth)), energy = 0;
    if (peak < 0x1p-126f) continue;
    float scale = 1 / peak; /* so that no square overflows */
    EACH(i, depth) {
      float square = (row[i] * scale) * (row[i] * scale);
      { _Pragma("clang fp reassociate(on)") energy += square; }
    }
    scale /= sqrtf(energy);
    EACH(i, depth) sums[i] += (row[i] * scale) * (row[i] * scale);
  }
  EACH(c, channels) {
    to[c] = 0;
    EACH(tap, taps) to[c] += sums[c * taps + tap];
  }
  float most = from_bits(peak_bits(to, channels));
  EACH(c, count) to[c] = c < channels ? sqrtf(fmaxf(to[c] / most, 0x1p-28f)) : to[c - channels];
}

/* The power of two at or below a size, or 1 for 0. */
static float power_below(float size) { return size > 0 ? ldexpf(1, ilogbf(size)) : 1; }

/* As `balance`, of channels by filters. `scales` has room for twice the filters. */
static bool balance(float *restrict weights, float *restrict channel_scales, float *restrict scales,
                    int64_t depth, int64_t filters) {
  float *squares = scales + filters;
  EACH(k, filters) scales[k] = squares[k] = 0;
  EACH(c, depth) EACH(k, filters) {
    uint32_t size = size_bits(weights + c * filters + k), peak = ((Bits *)scales)[k];
    ((Bits *)scales)[k] = size > peak ? size : peak;
  }
  if (!tilestep_are_finite(scales, filters)) return false;
  EACH(k, filters) scales[k] = power_below(scales[k]);
  EACH(c, depth) {
    float *row = weights + c * filters;
    EACH(k, filters) row[k] /= scales[k];
    float peak = from_bits(peak_bits(row, filters)), power = power_below(peak);
    channel_scales[c] = peak > 0 ? power : 0;
    if (power != 1) EACH(k, filters) row[k] /= power;
    EACH(k, filters) squares[k] += row[k] * row[k];
  }
  EACH(k, filters) {
    float power = power_below(sqrtf(squares[k] / depth));
    scales[k] = squares[k] > 0 ? scales[k] * power : 0;
    squares[k] = 1 / power;
  }
  EACH(c, depth) EACH(k, filters) weights[c * filters + k] *= squares[k];
  return true;
}

typedef struct {
  int64_t depth, filters, lanes, step, stride; /* that between panels */
} Panels;

/* As `pack_filters`. The filters' scales follow the balanced weights. The channels' scales become
 * the factors for the inputs. */
static void into_panels(float *panels, const float *weights, float *factors, Panels shape) {
  enum { CORRECTION, SCALE, STRONG, HEADER, MOST_LANES = 16, SPARE_INPUTS = 2 };
  int64_t depth = shape.depth, lanes = shape.lanes, unused = 0;
  EACH(c, depth) {
    unused += !factors[c];
    if (c * c * 2654435769u >> 31 & 1) factors[c] = -factors[c];
  }
  for (int64_t first = 0; first < shape.filters; first += lanes, panels += shape.stride) {
    int64_t count = least(lanes, shape.filters - first), most_faint = 0;
    float *body = panels + HEADER * lanes, limits[MOST_LANES] = {0};
    double corrections[MOST_LANES] = {0};
    int32_t faint[MOST_LANES] = {0};
    EACH(c, depth) {
      float sign = copysignf(1, factors[c]), *restrict row = body + c * lanes;
      IN_VECTORS EACH(k, count) {
        row[k] = sign * weights[c * shape.filters + first + k];
        limits[k] += row[k] * row[k];
      }
    }
    EACH(k, count) limits[k] = sqrtf(limits[k] / depth) / 24;
    EACH(c, depth) IN_VECTORS EACH(k, lanes) faint[k] += fabsf(body[c * lanes + k]) < limits[k];
    for (int64_t c = 0; c + shape.step <= depth; c += shape.step)
      IN_VECTORS EACH(k, lanes)
        corrections[k] -= (double)body[c * lanes + k] * body[(c + 1) * lanes + k];
    EACH(k, count) {
      panels[CORRECTION * lanes + k] = corrections[k];
      panels[SCALE * lanes + k] = weights[depth * shape.filters + first + k];
      if (faint[k] - unused > most_faint) most_faint = faint[k] - unused;
    }
    EACH(k, lanes) panels[STRONG * lanes + k] = most_faint + SPARE_INPUTS;
  }
}

typedef struct {
  int64_t groups, filters, channels, taps, lanes, block, bits, word_channels, bias, has_term,
      most_step, most_total, pairs;
} Steps;

/* One pass of `_gains` in kernels/stepped_blocks.py, for a group. It leaves `squares` zero. */
static void refine_sizes(float *sizes, float *squares, const float *weights, Steps shape) {
  int64_t depth = shape.channels * shape.taps;
  EACH(k, shape.filters) {
    const float *row = weights + k * depth;
    float peak = 0;
    EACH(c, shape.channels)
      peak = fmaxf(peak, from_bits(peak_bits(row + c * shape.taps, shape.taps)) / sizes[c]);
    EACH(c, peak ? shape.channels : 0) EACH(tap, shape.taps) {
      float share = row[c * shape.taps + tap] / sizes[c] / peak;
      squares[c] += share * share;
    }
  }
  EACH(c, shape.channels) {
    sizes[c] = fmaxf(sizes[c] * sqrtf(squares[c] / (shape.filters * shape.taps)), 0x1p-20f);
    squares[c] = 0;
  }
}

/* For each group's `width` channels. The panels after them are still empty, and lend their room. */
static void find_gains(float *gains, const float *weights, Steps shape, int64_t width) {
  float top = -INFINITY;
  EACH(g, shape.groups) {
    float *own = gains + g * width;
    const float *filters = weights + g * shape.filters * shape.channels * shape.taps;
    EACH(c, shape.channels) own[c] = 1;
    EACH(pass, 2) refine_sizes(own, gains + shape.groups * width, filters, shape);
    EACH(c, shape.channels) top = fmaxf(top, own[c] = log2f(own[c]));
  }
  EACH(g, shape.groups) EACH(c, shape.channels)
    gains[g * width + c] = exp2f(rintf(gains[g * width + c] - top));
}

/* As `rounded` and `_words_of`, for one block of one filter. Its words lie a vector apart. */
static void round_block(float *to, const float *weights, const float *gains, int64_t count,
                        Steps shape) {
  float values[RUN] = {0}, largest = 0;
  double total = 0;
  EACH(i, count) {
    values[i] = weights[i * shape.taps] / gains[i];
    largest = fmaxf(largest, fabsf(values[i])), total += fabsf(values[i]);
  }
  float scale = fmaxf(largest / shape.most_step, total / shape.most_total);
  to[0] = scale = scale < 0x1p-126f ? 0 : scale;
  Bits *words = (Bits *)to + (1 + !!shape.pairs + shape.has_term) * shape.lanes;
  int64_t a_word = 32 / shape.bits, sum = 0;
  EACH(i, shape.block) {
    int32_t step = scale ? rintf(values[i] / scale) : 0, place = i % a_word;
    int shift = place / shape.word_channels * shape.bits +
                place % shape.word_channels * (32 / shape.word_channels);
    uint32_t field = (step + shape.bias) & ((1 << shape.bits) - 1);
    words[i / a_word * shape.lanes] |= field << shift;
    sum += step;
  }
  EACH(pair, shape.pairs) {
    Bits *a = words + 2 * pair * shape.lanes, *b = a + shape.lanes;
    int32_t lift = 1 << 14, low = ((int16_t)*a + lift) * ((int16_t)*b + lift) - lift * lift;
    ((Bits *)to)[shape.lanes] -= low + (int16_t)(*a >> 16) * (int16_t)(*b >> 16);
    *a -= (*a & 0x8000) << 1, *b -= (*b & 0x8000) << 1;
  }
  if (shape.has_term) to[shape.lanes] = (double)sum * scale;
}

static void into_steps(float *gains, const float *weights, Steps shape) {
  int64_t blocks = (shape.channels + shape.block - 1) / shape.block, width = blocks * shape.block;
  int64_t record = (1 + !!shape.pairs + shape.has_term + shape.block * shape.bits / 32) * shape.lanes;
  int64_t panels = (shape.filters + shape.lanes - 1) / shape.lanes;
  find_gains(gains, weights, shape, width);
  EACH(g, shape.groups) EACH(k, shape.filters) EACH(tap, shape.taps) EACH(b, blocks) {
    int64_t c = b * shape.block, panel = g * panels + k / shape.lanes;
    int64_t start = shape.groups * width + ((panel * shape.taps + tap) * blocks + b) * record;
    round_block(gains + start + k % shape.lanes,
                weights + ((g * shape.filters + k) * shape.channels + c) * shape.taps + tap,
                gains + g * width + c, least(shape.block, shape.channels - c), shape);
  }
}

bool tilestep_pack(int64_t kind, float *const *places, const int64_t *n) {
  float *a = places[0], *b = places[1], *c = places[2];
  switch (kind) {
    case CLEAN: return clean(a, b, c, n[0], n[1]);
    case BALANCE: return balance(a, b, c, n[0], n[1]);
    case MAP: map(a, b, c, n[0], n[1], n + 2); break;
    case BLOCKS: into_blocks(a, b, *(const Blocks *)n); break;
    case TRANSFORM: transform(a, b, c, n[0], n[1], n[2], n[3]); break;
    case CHANNEL_WEIGHTS: weigh_channels(a, b, c, n[0], n[1], n[2], n[3]); break;
    case STEPS: into_steps(a, b, *(const Steps *)n); break;
    case PANELS: into_panels(a, b, c, *(const Panels *)n); break;
  }
  return true;
}
