var<private> block: i32;

@compute @workgroup_size($threads)
fn main(
  @builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) own: u32, $subgroups
) {
  block = i32(group.x);
  me = own;
  $number_by_subgroup
  work(i32(me));
  if $is_software { require_whole_loops(); }
  report();
}
