// A warp's 16 rows of a matrix product, spread over its registers, and how they are written out.
#pragma once

namespace jax_flash {

// Element i of a thread lies at (lane_row() + 8 * half_of(i), lane_column() + offset_of(i)).
// The four threads of a quad share their two rows.
inline u32 lane_row() { return threadIdx.x % 32 / 4; }
inline u32 lane_column() { return threadIdx.x % 4 * 2; }
constexpr int half_of(int i) { return i / 2 % 2; }
constexpr int offset_of(int i) { return i / 4 * 8 + i % 2; }

inline float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

template <int N>
inline void clear(float (&x)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) x[i] = 0;
}

template <int N>
inline void scale_rows(float (&x)[N], const float (&factors)[2]) {
  UNROLL
  for (int i = 0; i < N; ++i) x[i] *= factors[half_of(i)];
}

// Rounds a product so that it can be the left operand of the next.
template <int N>
inline void round_to_operand(const float (&x)[2 * N], Pair<Element> (&operand)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) operand[i] = Element::pack(x[2 * i], x[2 * i + 1]);
}

// Loads four matrices of 8 rows by 16 bytes; lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
inline void load_matrices(u32 (&x)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(row)));
  }
}

// Stores four 8 x 8 matrices; lane l gives the address of row l % 8 of matrix l / 8.
inline void store_matrices(void* row, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(row)), "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

// A branch here would cost the compiler its proof that the warp stays together, and with it the
// uniform registers that the matrix products take their addresses from.
inline void store_if(bool condition, float* to, float x) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(u32{condition}),
      "l"(to), "f"(x));
}

inline void store_if(bool condition, void* to, uint4 x) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          u32{condition}),
      "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}

inline void store_if(bool condition, void* to, uint2 x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(
                   u32{condition}),
               "l"(to), "r"(x.x), "r"(x.y));
}

// Where a warp's rows go, and how many rows and columns exist from there on.
struct Window {
  i64 offset, row_stride;
  int rows, columns;
  // With packed heads, `offset` is the tile's, and the warp starts at its row `first`.
  int first = 0, head_stride = 0;

  i64 offset_of_row(u32 row) const {
    return offset + (first + row) / kPack * row_stride + (first + row) % kPack * head_stride;
  }
};

// An array of (example, position, head, feature). Features come in multiples of 8.
struct Sequences {
  int length, heads, features;

  Window window(int example, int position, int head, int feature = 0) const {
    const i64 stride = i64{heads} * features;
    return {(i64{example} * length + position) * stride + head * features + feature, stride,
            length - position, features - feature};
  }

  // From row `first` of a tile whose rows run over kPack heads of each position.
  Window packed_window(int example, int position, int head, int feature, int first) const {
    if constexpr (kPack == 1) return window(example, position + first, head, feature);
    const Window tile = window(example, position, head, feature);
    return {tile.offset,  tile.row_stride, min(tile.rows, kTileRows) * kPack - first,
            tile.columns, first,           features};
  }
};

// A warp's own shared memory, through which 8 rows of 64 narrow elements become whole lines.
struct Transposer {
  uint4 pieces[8][8];

  // `pair(j)` is the thread's part of the j-th eight columns.
  template <int kGroups, class MakePair>
  void put(MakePair pair) {
    constexpr int kPerMatrix = 4 / sizeof(pair(0));
    const auto matrix = [&](int m) -> u32 {
      const auto part = [&](int j) -> u32 { return j < kGroups ? pair(j) : 0; };
      return kPerMatrix == 1 ? part(m) : __byte_perm(part(2 * m), part(2 * m + 1), 0x5410);
    };
    UNROLL
    for (int m = 0; m * kPerMatrix < kGroups; m += 4) {
      store_matrices(&at(lane() % 8, m + lane() / 8), matrix(m), matrix(m + 1), matrix(m + 2),
                     matrix(m + 3));
    }
  }

  // The j-th eight elements of a row.
  template <int kBytesEach>
  auto take(u32 row, u32 j) {
    if constexpr (kBytesEach == 2) {
      return at(row, j);
    } else {
      const uint4 both = at(row, j / 2);
      const u32 own = j % 2 ? 0x7632 : 0x5410;
      return uint2{__byte_perm(both.x, both.y, own), __byte_perm(both.z, both.w, own)};
    }
  }

 private:
  uint4& at(u32 row, u32 piece) { return pieces[row][piece ^ row]; }
};

// Writes `pair(i)`, the packed elements i and i + 1, for a fragment of N elements. Only the Hopper
// kernels have a transposer.
template <class Format, int N, class MakePair>
inline void store_pairs(void* array, const Window& to, Transposer* transposer, MakePair pair) {
  auto* const elements = static_cast<typename Format::Bits*>(array);
  if constexpr (sizeof(*elements) > 2 || !kIsHopper) {
    UNROLL
    for (int i = 0; i < N; i += 2) {
      const int row = lane_row() + 8 * half_of(i), column = lane_column() + offset_of(i);
      const Pair<Format> packed = pair(i);
      if (row < to.rows && column < to.columns) {
        *reinterpret_cast<Pair<Format>*>(elements + to.offset_of_row(row) + column) = packed;
      }
    }
  } else {
    const int line = lane() / 8, piece = lane() % 8, columns = min(to.columns, 2 * N);
    auto* const mine = elements + to.offset + line * to.row_stride + 8 * piece;
    static_for<ceil_div(N, 32)>([&](auto chunk) {
      constexpr int kFirst = 32 * decltype(chunk)::value;
      UNROLL
      for (int half = 0; half < 2; ++half) {
        __syncwarp();
        transposer->put<(N - kFirst < 32 ? N - kFirst : 32) / 4>(
            [&](int j) { return pair(kFirst + 4 * j + 2 * half); });
        __syncwarp();
        UNROLL
        for (int j = 0; j < 8; j += 4) {
          const int row = 8 * half + j, column = 2 * kFirst;
          store_if((line + row < to.rows) & (8 * piece + column < columns),
                   mine + row * to.row_stride + column,
                   transposer->take<sizeof(*elements)>(j + line, piece));
        }
      }
    });
  }
}

template <class Format, int N>
inline void store_scaled(void* array, const Window& to, Transposer* transposer, const float (&x)[N],
                         float factor) {
  store_pairs<Format, N>(array, to, transposer,
                         [&](int i) { return Format::pack(x[i] * factor, x[i + 1] * factor); });
}

}  // namespace jax_flash
