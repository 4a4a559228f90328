// 64-bit integers and f64, which WGSL lacks, as pairs of words with the low one first.

fn wide(x: i32) -> vec2u { return vec2u(u32(x), u32(x >> 31)); }
fn add64(a: vec2u, b: vec2u) -> vec2u { return a + b + vec2u(0, u32(a.x + b.x < a.x)); }
fn sub64(a: vec2u, b: vec2u) -> vec2u { return a - b - vec2u(0, u32(a.x < b.x)); }
fn negated_if(a: vec2u, test: bool) -> vec2u { return select(a, sub64(vec2u(), a), test); }
fn is_negative(a: vec2u) -> bool { return i32(a.y) < 0; }
fn less_u64(a: vec2u, b: vec2u) -> bool { return select((a.y < b.y), (a.x < b.x), a.y == b.y); }
fn less_i64(a: vec2u, b: vec2u) -> bool { return less_u64(a ^ vec2u(0, SIGN), b ^ vec2u(0, SIGN)); }
fn zeros64(a: vec2u) -> i32 {
  return i32(countLeadingZeros(a.y) + countLeadingZeros(a.x) * u32(a.y == 0));
}
fn left64(a: vec2u, n: i32) -> vec2u { return reverseBits(right64(reverseBits(a).yx, n)).yx; }
fn right64(a: vec2u, n: i32) -> vec2u {
  let low = (a.x >> u32(n & 31)) | ((a.y << 1) << u32(~n & 31));
  return select(
    vec2u(low, a.y >> u32(n & 31)), vec2u(a.y >> u32(n & 31), 0) * u32(n < 64), n >= 32
  );
}
fn mul32(a: u32, b: u32) -> vec2u {
  let p = vec2u(a & 0xffff, a >> 16).xxyy * vec2u(b & 0xffff, b >> 16).xyxy;
  return vec2u(
    a * b, p.w + (p.y >> 16) + (p.z >> 16) + (((p.x >> 16) + (p.y & 0xffff) + (p.z & 0xffff)) >> 16)
  );
}
fn mul64(a: vec2u, b: vec2u) -> vec2u { return mul32(a.x, b.x) + vec2u(0, a.x * b.y + a.y * b.x); }
fn div_u64(a: vec2u, b: vec2u) -> vec2u {
  if (a.y | b.y) == 0 { return vec2u(a.x / b.x, 0); }
  var q = vec2u();
  for (var n = zeros64(b) - zeros64(a); n >= 0; n--) {
    q = left64(q, 1)
      | vec2u(u32(!less_u64(right64(sub64(a, left64(mul64(q, b), n + 1)), n), b)), 0);
  }
  return q;
}
fn div_i64(a: vec2u, b: vec2u) -> vec2u {
  return negated_if(
    div_u64(negated_if(a, is_negative(a)), negated_if(b, is_negative(b))), is_negative(a ^ b)
  );
}

// The bits of the float that is nearest to m * 2^e, with so many digits and bits of exponent.
fn nearest64(negative: bool, m: vec2u, e: i32, digits: i32, width: i32) -> vec2u {
  let bias = (1i << u32(width - 1)) - 1;
  let top = e + 63 - zeros64(m);
  let whole = left64(m, zeros64(m));
  let drop = 62 - digits + max(1 - bias - top, 0);
  let halves = right64(whole, drop);
  let up = halves.x & (u32(any(left64(halves, drop) != whole)) | (halves.x >> 1)) & 1;
  let bits = add64(
    add64(left64(wide(max(top + bias - 1, 0)), digits), right64(halves, 1)), vec2u(up, 0)
  );
  let size = select(bits, left64(wide(2 * bias + 1), digits), top > bias) * u32(any(m != vec2u()));
  return size | left64(wide(i32(negative)), digits + width);
}

// A finite f64 is digits64 * 2^scale64, and its digits start at bit 52 unless it is zero.
fn size64(a: vec2u) -> vec2u { return a & vec2u(~0u, ~SIGN); }
fn raw64(a: vec2u) -> vec2u {
  return vec2u(a.x, (a.y & 0xfffff) | (u32((a.y & 0x7ff00000) != 0) << 20));
}
fn digits64(a: vec2u) -> vec2u { return left64(raw64(a), zeros64(raw64(a)) - 11); }
fn scale64(a: vec2u) -> i32 { return max(i32(size64(a).y >> 20), 1) - 1064 - zeros64(raw64(a)); }
fn is_finite64(a: vec2u) -> bool { return size64(a).y < 0x7ff00000; }
fn is_nan64(a: vec2u) -> bool { return less_u64(vec2u(0, 0x7ff00000), size64(a)); }
fn is_usual64(a: vec2u) -> bool { return is_finite64(a) && any(size64(a) != vec2u()); }
fn real64(negative: bool, m: vec2u, e: i32) -> vec2u { return nearest64(negative, m, e, 52, 11); }
fn sticky64(a: vec2u, lost: bool) -> vec2u { return a | vec2u(u32(lost), 0); }
// An f32 with which zeros, infinities and NaNs can be worked out, and such a result as an f64.
fn outline(a: vec2u) -> f32 {
  return constant(
    (a.y & SIGN)
      | select(
        select(INFINITE, NO_NUMBER, is_nan64(a)), 0x3f800000 * u32(is_usual64(a)), is_finite64(a)
      )
  );
}
fn special(x: f32) -> vec2u {
  return vec2u(0, (bits(x) & SIGN) | (0x7ff00000 * u32(size(x) != 0)) | (u32(is_nan(x)) << 19));
}

fn f64_of_u64(a: vec2u) -> vec2u { return real64(false, a, 0); }
fn f64_of_i64(a: vec2u) -> vec2u {
  return real64(is_negative(a), negated_if(a, is_negative(a)), 0);
}
fn f32_of_u64(a: vec2u) -> f32 { return bitcast<f32>(nearest64(false, a, 0, 23, 8).x); }
fn f32_of_i64(a: vec2u) -> f32 {
  return bitcast<f32>(nearest64(is_negative(a), negated_if(a, is_negative(a)), 0, 23, 8).x);
}
fn f64_of_f32(x: f32) -> vec2u {
  let m = vec2u((bits(x) & 0x7fffff) | (u32(size(x) >= 0x800000) << 23), 0);
  return select(
    special(x), real64(bits(x) >= SIGN, m, max(i32(size(x) >> 23), 1) - 150), size(x) < INFINITE
  );
}
fn f32_of_f64(a: vec2u) -> f32 {
  return select(
    outline(a),
    bitcast<f32>(nearest64(is_negative(a), digits64(a), scale64(a), 23, 8).x),
    is_finite64(a)
  );
}
// What doesn't fit, NaN included, becomes the lowest signed value.
fn whole64(a: vec2u, most: i32, lowest: vec2u) -> vec2u {
  let m = select(
    right64(digits64(a), -scale64(a)), left64(digits64(a), scale64(a)), scale64(a) > 0
  );
  return select(
    lowest,
    negated_if(m, is_negative(a)),
    scale64(a) + 52 < most - i32(most == 64 && is_negative(a))
  );
}

fn less_f64(a: vec2u, b: vec2u) -> bool {
  return less_i64(negated_if(size64(a), is_negative(a)), negated_if(size64(b), is_negative(b)))
    && !is_nan64(a) && !is_nan64(b);
}
fn sub_f64(a: vec2u, b: vec2u) -> vec2u { return add_f64(a, b ^ vec2u(0, SIGN)); }
fn add_f64(a: vec2u, b: vec2u) -> vec2u {
  let big = select(a, b, less_u64(size64(a), size64(b)));
  let small = a ^ b ^ big;
  let gap = scale64(big) - scale64(small);
  let whole = left64(digits64(small), 9);
  let part = sticky64(right64(whole, gap), any(left64(right64(whole, gap), gap) != whole));
  let m = add64(left64(digits64(big), 9), negated_if(part, is_negative(a ^ b)));
  return select(
    special(outline(a) + outline(b)),
    real64(is_negative(big) && any(m != vec2u()), m, scale64(big) - 9),
    is_usual64(big)
  );
}
fn mul_f64(a: vec2u, b: vec2u) -> vec2u {
  let x = left64(digits64(a), 11);
  let y = left64(digits64(b), 11);
  let low = mul32(x.x, y.x);
  let one = add64(mul32(x.y, y.x), vec2u(low.y, 0));
  let two = add64(mul32(x.x, y.y), vec2u(one.x, 0));
  let m = sticky64(
    add64(add64(mul32(x.y, y.y), vec2u(one.y, 0)), vec2u(two.y, 0)), (low.x | two.x) != 0
  );
  return select(
    special(outline(a) * outline(b)),
    real64(is_negative(a ^ b), m, scale64(a) + scale64(b) + 42),
    is_usual64(a) && is_usual64(b)
  );
}
fn div_f64(a: vec2u, b: vec2u) -> vec2u {  // fourteen digits at a time, each guessed a little low
  var q = vec2u();
  var r = digits64(a);
  let d = digits64(b);
  for (var n = 0; n < 4; n++) {
    let guess = wide(i32(max(f32(right64(r, 24).x) / f32(right64(d, 24).x | 1) * 16384 - 0.5, 0)));
    q = add64(left64(q, 14), guess);
    r = sub64(left64(r, 14), mul64(d, guess));
  }
  let m = sticky64(add64(q, wide(i32(!less_u64(r, d)))), any(r != vec2u()) && any(r != d));
  return select(
    special(outline(a) / outline(b)),
    real64(is_negative(a ^ b), m, scale64(a) - scale64(b) - 56),
    is_usual64(a) && is_usual64(b)
  );
}
fn mod_f64(a: vec2u, b: vec2u) -> vec2u {
  if !is_finite64(a) || is_nan64(b) || all(size64(b) == vec2u()) {
    return special(constant(NO_NUMBER));
  }
  if less_u64(size64(a), size64(b)) { return a; }
  var r = digits64(a);
  let d = digits64(b);
  for (var n = scale64(a); n >= scale64(b); n--) {
    r = left64(select(sub64(r, d), r, less_u64(r, d)), 1);
  }
  return real64(is_negative(a), r, scale64(b) - 1);
}
fn trunc_f64(a: vec2u) -> vec2u {
  let drop = clamp(-scale64(a), 0, 53);
  return select(left64(right64(a, drop), drop), a & vec2u(0, SIGN), drop == 53);
}
fn floor_f64(a: vec2u) -> vec2u {
  return select(trunc_f64(a), sub_f64(trunc_f64(a), ONE), less_f64(a, trunc_f64(a)));
}
fn even_f64(a: vec2u) -> vec2u {
  return select(
    a,
    sub_f64(add_f64(size64(a), vec2u(0, 0x43300000)), vec2u(0, 0x43300000)) | (a & vec2u(0, SIGN)),
    scale64(a) < 0
  );
}
fn sqrt_f64(a: vec2u) -> vec2u {
  var y = real64(
    false,
    wide(i32(sqrt(f32(right64(digits64(a), 24 - (scale64(a) & 1)).x)) * 4096)),
    scale64(a) >> 1
  );
  for (var n = 0; n < 2; n++) { y = add_f64(y, div_f64(a, y)) - vec2u(0, 0x100000); }
  return select(special(sqrt_f32(outline(a))), y, is_usual64(a) && !is_negative(a));
}
fn exp2_f64(a: vec2u) -> vec2u {
  let n = even_f64(a);
  let r = mul_f64(sub_f64(a, n), LN2);
  var y = ONE;
  for (var k = 14; k > 0; k--) { y = add_f64(ONE, div_f64(mul_f64(y, r), f64_of_i64(wide(k)))); }
  let far = special(exp2_f32(outline(a) * constant(INFINITE)));
  return select(
    far,
    real64(false, digits64(y), scale64(y) + i32(whole64(n, 31, vec2u()).x)),
    size64(a).y < 0x40b00000
  );
}
fn log2_f64(a: vec2u) -> vec2u {
  let over = i32(digits64(a).y > 0x16a09e);
  let m = real64(false, digits64(a), -52 - over);
  let z = div_f64(sub_f64(m, ONE), add_f64(m, ONE));
  let square = mul_f64(z, z);
  var y = vec2u();
  for (var k = 23; k > 0; k -= 2) {
    y = add_f64(mul_f64(y, square), div_f64(ONE + vec2u(0, 0x100000), f64_of_i64(wide(k))));
  }
  let found = add_f64(div_f64(mul_f64(y, z), LN2), f64_of_i64(wide(scale64(a) + 52 + over)));
  return select(special(log2_f32(outline(a))), found, is_usual64(a) && !is_negative(a));
}
// As sin_f32, with 192 of the digits of 2 / pi.
fn sin_f64(a: vec2u, phase: u32) -> vec2u {
  var digits = array(
    0u, 0, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041,
    0xfe5163ab, 0xdebbc561, 0xb7246e3a, 0x424dd2e0, 0x6492eea, 0x9d1921c, 0xfe1deb1c, 0xb129a73e,
    0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41, 0x3991d639, 0x835339f4, 0x9c845f8b, 0xbdf9283b,
    0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f, 0x6d367ecf, 0x27cb09b7, 0x4f463f66, 0x9e5fea2d,
    0x7527bac7, 0xebe5f17b, 0x3d0739f7, 0x8a5292ea, 0x6bfb5fb1, 0x1f8d5d08, 0x56033046
  );
  let at = clamp(scale64(a) + 62, 0, 1033);
  var turns = array<u32, 6>();
  var carry = vec2u();
  let m = digits64(a);
  for (var k = 0; k < 6; k++) {
    let word = left64(vec2u(digits[(at >> 5) + 6 - k], digits[(at >> 5) + 5 - k]), at & 31).y;
    let low = add64(mul32(word, m.x), vec2u(carry.x, 0));
    turns[k] = low.x;
    carry = add64(add64(mul32(word, m.y), vec2u(low.y, 0)), vec2u(carry.y, 0));
  }
  let high = left64(vec2u(turns[4], turns[5]), 2) | vec2u(turns[3] >> 30, 0);
  let rest = real64(false, left64(vec2u(turns[2], turns[3]), 2) | vec2u(turns[1] >> 30, 0), -64);
  let is_small = size64(a).y < 0x3fe92000;
  let own = (turns[5] + 0x20000000) >> 30;
  let r = select(
    mul_f64(add_f64(f64_of_i64(high), rest), vec2u(0x54442d18, 0x3bf921fb)) ^ (a & vec2u(0, SIGN)),
    a,
    is_small
  );
  let quadrant = phase + select(select(own, 4 - own, is_negative(a)), 0, is_small);
  let square = mul_f64(r, r);
  var y = ONE;
  for (var k = 19 - i32(quadrant & 1); k > 1; k -= 2) {
    y = sub_f64(ONE, div_f64(mul_f64(y, square), f64_of_i64(wide(k * k - k))));
  }
  return select(
    special(constant(NO_NUMBER)),
    mul_f64(y, select(r, ONE, (quadrant & 1) != 0)) ^ vec2u(0, (quadrant & 2) << 30),
    is_finite64(a)
  );
}
const ONE = vec2u(0, 0x3ff00000);
const LN2 = vec2u(0xfefa39ef, 0x3fe62e42);
