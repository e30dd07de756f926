// Which keys of which queries each block of attend_wide.cu takes. attend_schedule.py is the launcher's side.
//
// A vector is one head's query. A job is VECTORS vectors with their list of keys: the heads of one row, or of all the
// rows of a row group. A stretch is a range of a job's keys.
#pragma once
#include "common.cuh"

constexpr int LATENT = 512;

// Which row and head each of a job's vectors is.
struct Vectors {
  int first_row;
  int first_head;
  int row_shift;  // a row has 2^row_shift vectors
  int rows;
  int heads;

  INLINE int row(int vector) const { return first_row + (vector >> row_shift); }
  INLINE int head(int vector) const { return first_head + (vector & (1 << row_shift) - 1); }
  INLINE bool exists(int vector) const { return row(vector) < rows && head(vector) < heads; }
  INLINE i64 index(int vector) const { return i64(row(vector)) * heads + head(vector); }
};

// The queries' shape, which gives the jobs.
struct Jobs {
  int rows;
  int heads;
  int row_shift;

  // All lanes of a warp call these. The shuffle keeps the work of a division out of the loop over tiles.
  INLINE int of_a_group() const { return __shfl_sync(WARP, cdiv(heads, VECTORS), 0); }
  INLINE int group(int job) const { return u32(job) / of_a_group(); }

  INLINE Vectors vectors(int job) const {
    const u32 count = of_a_group();
    return {int(job / count) * (VECTORS >> row_shift), int(job % count) * VECTORS, row_shift, rows, heads};
  }
};

constexpr int NONE = -1;

struct Stretch {
  int job;  // or NONE
  int first_part;
  int end_part;
  int partial;  // its number among the partial results, or NONE if it is a whole job
};

// The last jobs are dealt out whole, in waves. The first `split_jobs` are each cut into `parts` equal parts, and every
// block takes the next `block_parts` of all those.
struct Schedule {
  int jobs;
  int waves;
  int split_jobs;
  int parts;
  int block_parts;

  // This block's n-th stretch. A prompt's last rows take longest, so they go first, and every other wave runs
  // backwards.
  INLINE Stretch stretch(int n) const {
    const int blocks = gridDim.x;
    const int from_end = blocks - 1 - blockIdx.x;
    if (n < waves) {
      const int job = jobs - 1 - n * blocks - (n % 2 ? from_end : blockIdx.x);
      return {job >= split_jobs ? job : NONE, 0, parts, NONE};
    }
    const int start = from_end * block_parts;
    const int job = u32(start) / parts + n - waves;
    const int first_part = max(start - job * parts, 0);
    const int end_part = min(start + block_parts - job * parts, parts);
    return {job < split_jobs && end_part > 0 ? job : NONE, first_part, end_part, from_end + job};
  }

  // A split job's partial results have consecutive numbers, in the order of its keys.
  INLINE int first_partial(int job) const { return job * parts / block_parts + job; }
  INLINE int end_partial(int job) const { return cdiv((job + 1) * parts, block_parts) + job; }
};
