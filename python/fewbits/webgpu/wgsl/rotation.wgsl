{#
These passes rotate runs along the middle axis of `params.sizes`, as cpp/quant/rotation.h does. A
rotation is `weigh` and then `butterfly` for each power of two. Its inverse has `weigh` last.
#}
struct PlaceInRun { place: u32, run: u32 }

// What is left of the axis after its whole runs is cut into powers of two, the longest first.
fn place_in_run(index: u32) -> PlaceInRun {
  let along = index / params.sizes.z % params.sizes.y;
  let run = min(1u << firstLeadingBit(along ^ params.sizes.y), params.rotation);
  return PlaceInRun(along % run, run);
}

fn element_at(index: u32) -> Single {
  var x = load_span(index);
  return widen(element_of(&x, 0u));
}

// Multiplies each element by its sign over the root of its run's length.
@compute @workgroup_size(THREADS)
fn weigh(at: Invocation) {
  if place_of(at) >= params.count { return; }
  let index = params.first + place_of(at);
  let spot = place_in_run(index);
  let stages = firstLeadingBit(spot.run);
  let size = select(SINGLE_ONE, 0x3f3504f3u, stages % 2u == 1u) - ((stages / 2u) << 23u);
  let sign = (signs[spot.place / 32u] >> (spot.place % 32u)) << 31u;
  let y = single_multiply(element_at(index), size | sign);
  let stopped = min(single_size(y), LARGEST_OUTPUT) | (y & SINGLE_SIGN);
  store_element(index, narrow(select(y, stopped, single_is_finite(y))));
}

// Replaces each two elements that are `params.distance` apart by their sum and their difference.
@compute @workgroup_size(THREADS)
fn butterfly(at: Invocation) {
  if place_of(at) >= params.count { return; }
  let index = params.first + place_of(at);
  let spot = place_in_run(index);
  let gap = params.distance * params.sizes.z;
  var y = element_at(index);
  if (spot.place & params.distance) != 0u {
    y = single_subtract(element_at(index - gap), y);
  } else if params.distance < spot.run {
    y = single_add(y, element_at(index + gap));
  }
  store_element(index, narrow(y));
}
