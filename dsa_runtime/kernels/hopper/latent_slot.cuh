// The layout of a slot of the latent cache.
//
// Constants: FP8, the cache's type; ROPE, 64 or 0.
#pragma once

constexpr int LATENT = 512;
constexpr int ROPE_AT = FP8 ? 528 : 1024;  // in bytes. An FP8 latent is followed by its four scales.
constexpr int SLOT_BYTES = ROPE_AT + 2 * ROPE;
