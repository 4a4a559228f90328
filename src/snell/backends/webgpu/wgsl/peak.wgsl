// The roofline's probe: 16 chains of 2,048 multiply-adds in each thread.
fn work(thread: i32) {
  var a = vec4f(f32(thread)) + vec4f(1, 2, 3, 4);
  var b = a * 2;
  var c = a * 3;
  var d = a * 5;
  let k = vec4f(constant(0x3f000000));
  for (var n = 0; n < 1024; n++) {
    a = fma(a, k, k);
    b = fma(b, k, a);
    c = fma(c, k, k);
    d = fma(d, k, c);
    a = fma(a, k, k);
    b = fma(b, k, a);
    c = fma(c, k, k);
    d = fma(d, k, c);
  }
  fail(dot(b, d) < 0, vec4u(2));
}
