@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> c: array<f32>;

@compute @workgroup_size(16, 16)
fn main(@builtin(global_invocation_id) at: vec3u) {
  var sum = 0.0;
  for (var k = 0u; k < 512; k++) {
    sum += a[at.y * 512 + k] * b[k * 512 + at.x];
  }
  c[at.y * 512 + at.x] = sum;
}
