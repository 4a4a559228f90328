// What every kernel uses.

struct Launch { number: u32, zero: u32 }
@group(0) @binding(0) var<uniform> dims: array<vec4i, 16>;
@group(0) @binding(1) var<uniform> launch: Launch;
@group(0) @binding(2) var<storage, read_write> fault: array<atomic<u32>, 8>;

// A thread can't leave while others wait for it. It notes its first fault, and goes on safely.
var<private> problem: vec4u;  // its kind, the index's two words, and the size
fn fail(test: bool, found: vec4u) { problem = select(problem, found, test && problem.x == 0); }
fn checked(index: vec2u, extent: i32, real: bool) -> i32 {
  let fits = less_u64(index, wide(extent));
  fail(real && !fits, vec4u(1, index, u32(extent)));
  return i32(index.x) * i32(fits);
}
fn report() {
  if problem.x != 0 && atomicExchange(&fault[5], 1u) == 0 {
    atomicStore(&fault[0], problem.x);
    atomicStore(&fault[1], launch.number);
    atomicStore(&fault[2], problem.y);
    atomicStore(&fault[3], problem.z);
    atomicStore(&fault[4], problem.w);
  }
}
// llvmpipe leaves every loop early, and silently, once a thread has taken 65,535 steps of them.
fn require_whole_loops() {
  var steps = 0u;
  for (var n = launch.zero; n < launch.zero * 3 + 2; n++) { steps = steps * 3 + 1; }
  fail(steps != 4, vec4u(3));
}

fn floor_div(a: i32, b: i32) -> i32 { return select(a, a - b + 1, a < 0) / b; }
// The offset `own + rest`, with its bits in `mask` xored by those three places higher.
fn swizzled(own: i32, rest: i32, mask: i32) -> i32 {
  return (own ^ ((own >> 3) & mask) ^ ((rest ^ (rest >> 3)) & mask)) + (rest & ~mask);
}

// Threads are numbered by subgroup if those are full, and `together` is then their size. A value
// that is further away goes through workgroup memory.
var<private> me: u32;
var<private> together = 1u;
var<private> side = 0u;  // the halves take turns, so that one barrier is enough
var<workgroup> passing: array<u32, 2 * $threads>;
fn number(count: u32, width: u32, subgroup: u32, lane: u32) {
  if count * width == $threads {
    together = width;
    me = subgroup * width + lane;
  }
}
fn exchange(x: u32, mask: u32) -> u32 {
  if mask < together { return $shuffled; }
  side ^= $threads;
  passing[side + me] = x;
  workgroupBarrier();
  return passing[side + (me ^ mask)];
}

// A driver may suppose that floats are finite, and regroup their arithmetic. So each constant and
// result is hidden behind a zero that it doesn't know, and each decision is taken on the bits.
const SIGN = 0x80000000u;
const NORMAL = 0x00800000u;
const INFINITE = 0x7f800000u;
const NO_NUMBER = 0x7fc00000u;
fn bits(x: f32) -> u32 { return bitcast<u32>(x); }
fn size(x: f32) -> u32 { return bits(x) & ~SIGN; }
fn constant(word: u32) -> f32 { return bitcast<f32>(word ^ launch.zero); }
fn is_nan(x: f32) -> bool { return size(x) > INFINITE; }
fn order(x: f32) -> i32 { return select(i32(size(x)), -i32(size(x)), bits(x) >= SIGN); }
fn less_f32(a: f32, b: f32) -> bool {
  return order(a) < order(b) && max(size(a), size(b)) <= INFINITE;
}
fn add_f32(a: f32, b: f32) -> f32 { return constant(bits(a + b)); }
fn mul_f32(a: f32, b: f32) -> f32 { return constant(bits(a * b)); }
// A GPU's arithmetic may flush a subnormal, which these have no need to.
fn negated_f32(x: f32) -> f32 { return bitcast<f32>(bits(x) ^ SIGN); }
fn magnitude_f32(x: f32) -> f32 { return bitcast<f32>(size(x)); }
fn floor_f32(x: f32) -> f32 { return select(floor(x), -1, order(x) < 0 && size(x) < NORMAL); }
fn mod_f32(a: f32, b: f32) -> f32 { return f32_of_f64(mod_f64(f64_of_f32(a), f64_of_f32(b))); }
fn whole32(x: f32) -> i32 { return select(i32(SIGN), i32(x), size(x) < 0x4f000000); }

fn from_bf16(x: i32) -> f32 { return bitcast<f32>(x << 16); }
fn from_f16(x: i32) -> f32 {  // WGSL may flush a subnormal one
  return select(
    unpack2x16float(u32(x)).x,
    bitcast<f32>(bits(f32(x & 1023) * 0x1p-24f) | (u32(x >> 15) << 31)),
    (x & 0x7c00) == 0
  );
}
fn to_bf16(x: f32) -> i32 {
  return i32(select(bits(x) + 0x7fff + ((bits(x) >> 16) & 1), NO_NUMBER, is_nan(x)) >> 16);
}
fn to_f16(x: f32) -> i32 {
  let normal = min((size(x) - 0x37fff001 + ((size(x) >> 13) & 1)) >> 13, 0x7c00);
  return i32(
    select(select(normal, u32(round(abs(x) * 0x1p24f)), size(x) < 0x38800000), 0x7e00, is_nan(x))
      | ((bits(x) >> 31) << 15)
  );
}

// A GPU rounds its own quotients and roots by a few units, and takes subnormals as zeros. So those
// are only guesses here, which an exact remainder corrects.
// A finite f32 is digits32 * 2^(exponent32 - 23), and its digits start at bit 23 unless it is zero.
fn widened32(x: f32) -> u32 { return select(size(x), bits(f32(size(x))), size(x) < NORMAL); }
fn digits32(x: f32) -> i32 { return i32((widened32(x) & 0x7fffff) | NORMAL); }
fn exponent32(x: f32) -> i32 { return i32(widened32(x) >> 23) - select(127, 276, size(x) < NORMAL); }
fn is_usual32(x: f32) -> bool { return size(x) - 1 < INFINITE - 1; }
// The bits of the f32 that is nearest to 25 digits, of which the first is worth 2^e.
fn nearest32(digits: i32, has_more: bool, e: i32) -> u32 {
  let drop = u32(clamp(-126 - e, 0, 25));
  let halves = digits >> drop;
  let up = halves & (i32(has_more || (halves << drop) != digits) | (halves >> 1)) & 1;
  return select(u32((max(e + 126, 0) << 23) + (halves >> 1) + up), INFINITE, e > 127);
}
fn div_f32(a: f32, b: f32) -> f32 {
  let d = digits32(b);
  let is_under_one = digits32(a) < d;
  let n = digits32(a) << u32(is_under_one);
  let guess = i32(f32(n) / f32(d) * 0x1p24f) - 16;
  let rest = u32((n << 24) - guess * d);
  let e = exponent32(a) - exponent32(b) - i32(is_under_one);
  let usual = nearest32(guess + i32(rest / u32(d)), rest % u32(d) != 0, e);
  let has_none = is_nan(a) || is_nan(b) || size(a) == size(b);
  let special = select(INFINITE * u32(size(a) > size(b)), NO_NUMBER, has_none);
  let sign = (bits(a) ^ bits(b)) & SIGN;
  return constant(select(special, usual, is_usual32(a) && is_usual32(b)) | sign);
}
fn sqrt_f32(x: f32) -> f32 {
  let n = digits32(x) << u32(exponent32(x) & 1);
  let guess = i32(sqrt(f32(n) * 0x1p25f)) - 16;
  let near = guess + i32(u32((n << 25) - guess * guess) / u32(2 * guess));
  let rest = (n << 25) - near * near;
  let usual = nearest32(near - i32(rest < 0), rest != 0, exponent32(x) >> 1);
  return constant(select(select(bits(x), usual, is_usual32(x)), NO_NUMBER, order(x) < 0));
}

// WGSL's own are far less accurate, and say nothing of the ends of their ranges.
fn exp2_f32(x: f32) -> f32 {
  let near = bitcast<f32>(min(size(x), 0x43200000) | (bits(x) & SIGN));
  let n = i32(round(near));
  let r = near - f32(n);
  let head = ((1.52527338e-5 * r + 1.54035304e-4) * r + 1.33335581e-3) * r + 9.61812911e-3;
  let y = (((head * r + 5.55041087e-2) * r + 0.240226507) * r + 0.693147181) * r + 1;
  let scaled = nearest32(digits32(y) << 1, false, n + i32(bits(y) >> 23) - 127);
  return constant(select(scaled, NO_NUMBER, is_nan(x)));
}
fn log2_f32(x: f32) -> f32 {
  let tiny = size(x) < 0x800000;
  let word = widened32(x);
  let e = (i32(word) - 0x3f3504f3) >> 23;
  let m = bitcast<f32>(i32(word) - (e << 23));
  let z = constant(bits(add_f32(m, -1) / (m + 1)));
  let s = z * z;
  let y = mul_f32(
    z, (((0.320598898 * s + 0.412198583) * s + 0.577078016) * s + 0.961796694) * s + 2.88539008
  ) + f32(e - 149 * i32(tiny));
  return select(
    select(select(y, x, size(x) >= INFINITE), constant(NO_NUMBER), order(x) < 0),
    constant(SIGN | INFINITE),
    size(x) == 0
  );
}
// It multiplies by the 96 binary digits of 2 / pi that matter: those before them add whole turns.
fn sin_f32(x: f32, phase: u32) -> f32 {
  var digits = array(
    0u, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab
  );
  let at = max(i32(size(x) >> 23) - 120, 0);
  let n = at >> 5;
  let m = (bits(x) & 0x7fffff) | 0x800000;
  let high = vec2u(
    left64(vec2u(digits[n + 2], digits[n + 1]), at & 31).y,
    left64(vec2u(digits[n + 1], digits[n]), at & 31).y
  );
  let low = mul32(m, left64(vec2u(digits[n + 3], digits[n + 2]), at & 31).y).y;
  // A whole turn is 2^64.
  let turns = negated_if(add64(mul64(vec2u(m, 0), high), vec2u(low, 0)), bits(x) >= SIGN);
  let is_small = size(x) < 0x3f48f5c3;
  let quadrant = phase + select((turns.y + 0x20000000) >> 30, 0, is_small);
  let r = select(mul_f32(f32_of_i64(left64(turns, 2)), 1.57079633 * 0x1p-64f), x, is_small);
  let s = -r * r;
  let odd = select(
    r + mul_f32(r * s, ((s / 362880 + 1.0 / 5040) * s + 1.0 / 120) * s + 1.0 / 6),
    r,
    size(r) < 0x38000000
  );
  let even = 1
    + mul_f32(s, (((s / 3628800 + 1.0 / 40320) * s + 1.0 / 720) * s + 1.0 / 24) * s + 0.5);
  return constant(
    select(
      bits(select(odd, even, (quadrant & 1) != 0)) ^ ((quadrant & 2) << 30),
      NO_NUMBER,
      size(x) >= INFINITE
    )
  );
}
