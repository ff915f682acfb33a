; The working memory of a call: one region, which is kept for later calls.
;
; A buffer goes to the lowest offset that is free, so a layer reuses the bytes that were just given
; back. Offsets do not depend on the region's size: a buffer that falls beyond its end is allocated
; apart, and after the call the region grows to the highest end. The same call then allocates nothing.

; The region, its size, the first live block by offset, and the highest end so far.
%Workspace = type {ptr, i64, ptr, i64}
; In the cache line before a buffer: the next block, the offsets at which this one starts and ends,
; and what to free if it lies outside the region.
%Block = type {ptr, i64, i64, ptr}

; Regions that no call has, each with its size in its first word. A lock would not survive `fork`.
@idle = internal global [$most_threads x ptr] zeroinitializer, align 128

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare i64 @get_phys_pages()
declare i32 @getpagesize()

define internal i64 @round_up(i64 %size, i64 %power) {
  %below = sub i64 %power, 1
  %above = add i64 %size, %below
  %mask = sub i64 0, %power
  %rounded = and i64 %above, %mask
  ret i64 %rounded
}

; Linux grants more memory than it has, and kills the process that then uses it.
define internal i1 @fits_machine(i64 %bytes) {
  %pages = call i64 @get_phys_pages()
  %page = call i32 @getpagesize()
  %wide = zext i32 %page to i64
  %all = mul i64 %pages, %wide
  %fits = icmp ule i64 %bytes, %all
  ret i1 %fits
}

; Null if no region is idle.
define internal ptr @take_idle() {
start:
  br label %look
look:
  %i = phi i64 [0, %start], [%next, %onward]
  %slot = getelementptr ptr, ptr @idle, i64 %i
  %seen = load atomic ptr, ptr %slot monotonic, align 8
  %empty = icmp eq ptr %seen, null
  br i1 %empty, label %onward, label %claim
claim:
  %region = atomicrmw xchg ptr %slot, ptr null acquire
  %lost = icmp eq ptr %region, null
  br i1 %lost, label %onward, label %found
onward:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, $most_threads
  br i1 %more, label %look, label %none
found:
  ret ptr %region
none:
  ret ptr null
}

define internal void @make_idle(ptr %region, i64 %size) {
start:
  store i64 %size, ptr %region
  br label %look
look:
  %i = phi i64 [0, %start], [%next, %onward]
  %slot = getelementptr ptr, ptr @idle, i64 %i
  %outcome = cmpxchg ptr %slot, ptr null, ptr %region release monotonic
  %placed = extractvalue {ptr, i1} %outcome, 1
  br i1 %placed, label %done, label %onward
onward:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, $most_threads
  br i1 %more, label %look, label %discard
discard:
  call void @free(ptr %region)
  br label %done
done:
  ret void
}

define void @tilestep_trim() {
start:
  br label %next
next:
  %region = call ptr @take_idle()
  call void @free(ptr %region)
  %none = icmp eq ptr %region, null
  br i1 %none, label %done, label %next
done:
  ret void
}

define internal void @open_workspace(ptr %space) {
start:
  store %Workspace zeroinitializer, ptr %space
  %region = call ptr @take_idle()
  %none = icmp eq ptr %region, null
  br i1 %none, label %done, label %adopt
adopt:
  %size = load i64, ptr %region
  %size.at = getelementptr %Workspace, ptr %space, i32 0, i32 1
  store ptr %region, ptr %space
  store i64 %size, ptr %size.at
  br label %done
done:
  ret void
}

; For a workspace with no live block. If memory is short, it is left with no region.
define internal void @grow(ptr %space, i64 %least) {
start:
  %size.at = getelementptr %Workspace, ptr %space, i32 0, i32 1
  %old.size = load i64, ptr %size.at
  %enough = icmp ule i64 %least, %old.size
  br i1 %enough, label %done, label %weigh
weigh:
  %possible = call i1 @fits_machine(i64 %least)
  br i1 %possible, label %replace, label %done
replace:
  %old = load ptr, ptr %space
  call void @free(ptr %old)
  %large = icmp ugt i64 %least, 262144
  %page = select i1 %large, i64 2097152, i64 4096
  %size = call i64 @round_up(i64 %least, i64 %page)
  %region = call ptr @aligned_alloc(i64 %page, i64 %size)
  %granted = icmp ne ptr %region, null
  %new.size = select i1 %granted, i64 %size, i64 0
  store ptr %region, ptr %space
  store i64 %new.size, ptr %size.at
  %huge = and i1 %large, %granted
  br i1 %huge, label %advise, label %done
advise:
  ; MADV_HUGEPAGE. It is only advice, so a refusal does not matter.
  call i32 @madvise(ptr %region, i64 %size, i32 14)
  br label %done
done:
  ret void
}

; A call that failed does not make the region grow.
define internal void @close_workspace(ptr %space, i1 %succeeded) {
start:
  %first.at = getelementptr %Workspace, ptr %space, i32 0, i32 2
  %first = load ptr, ptr %first.at
  br label %test
test:
  %block = phi ptr [%first, %start], [%next, %each]
  %last = icmp eq ptr %block, null
  br i1 %last, label %emptied, label %each
each:
  %next = load ptr, ptr %block
  %apart.at = getelementptr %Block, ptr %block, i32 0, i32 3
  %apart = load ptr, ptr %apart.at
  call void @free(ptr %apart)
  br label %test
emptied:
  %peak.at = getelementptr %Workspace, ptr %space, i32 0, i32 3
  %peak = load i64, ptr %peak.at
  %least = select i1 %succeeded, i64 %peak, i64 0
  call void @grow(ptr %space, i64 %least)
  %region = load ptr, ptr %space
  %none = icmp eq ptr %region, null
  br i1 %none, label %done, label %keep
keep:
  %size.at = getelementptr %Workspace, ptr %space, i32 0, i32 1
  %size = load i64, ptr %size.at
  call void @make_idle(ptr %region, i64 %size)
  br label %done
done:
  ret void
}

; Null if memory is short.
define internal ptr @take(ptr %space, i64 %asked, i64 %bytes) {
start:
  %alignment = call i64 @llvm.umax.i64(i64 %asked, i64 64)
  %lines = call i64 @round_up(i64 %bytes, i64 64)
  ; Buffers a whole number of pages apart would fight over the same cache sets.
  %small = icmp ult i64 %bytes, 4096
  %skew = select i1 %small, i64 0, i64 256
  %room = add i64 %lines, %skew
  %first.at = getelementptr %Workspace, ptr %space, i32 0, i32 2
  br label %look
look:
  %link = phi ptr [%first.at, %start], [%after, %pass]
  %from = phi i64 [0, %start], [%after.end, %pass]
  %past.header = add i64 %from, 64
  %offset = call i64 @round_up(i64 %past.header, i64 %alignment)
  %end = add i64 %offset, %room
  %after = load ptr, ptr %link
  %at.top = icmp eq ptr %after, null
  br i1 %at.top, label %top, label %gap
gap:
  %after.start.at = getelementptr %Block, ptr %after, i32 0, i32 1
  %after.start = load i64, ptr %after.start.at
  %fits = icmp ule i64 %end, %after.start
  br i1 %fits, label %place, label %pass
pass:
  %after.end.at = getelementptr %Block, ptr %after, i32 0, i32 2
  %after.end = load i64, ptr %after.end.at
  br label %look
top:
  %alone = icmp eq ptr %link, %first.at
  br i1 %alone, label %widen, label %place
widen:
  call void @grow(ptr %space, i64 %end)
  br label %place
place:
  %size.at = getelementptr %Workspace, ptr %space, i32 0, i32 1
  %size = load i64, ptr %size.at
  %within = icmp ule i64 %end, %size
  %alignable = icmp ule i64 %alignment, 4096
  %inside = and i1 %within, %alignable
  br i1 %inside, label %in.region, label %weigh
in.region:
  %region = load ptr, ptr %space
  %own = getelementptr i8, ptr %region, i64 %offset
  br label %record
weigh:
  %possible = call i1 @fits_machine(i64 %end)
  br i1 %possible, label %outside, label %refuse
outside:
  %padded = add i64 %room, %alignment
  %whole = call i64 @round_up(i64 %padded, i64 %alignment)
  %allocated = call ptr @aligned_alloc(i64 %alignment, i64 %whole)
  %other = getelementptr i8, ptr %allocated, i64 %alignment
  %refused = icmp eq ptr %allocated, null
  br i1 %refused, label %refuse, label %record
record:
  %buffer = phi ptr [%own, %in.region], [%other, %outside]
  %apart = phi ptr [null, %in.region], [%allocated, %outside]
  %block = getelementptr i8, ptr %buffer, i64 -64
  %header.0 = insertvalue %Block poison, ptr %after, 0
  %header.1 = insertvalue %Block %header.0, i64 %from, 1
  %header.2 = insertvalue %Block %header.1, i64 %end, 2
  %header = insertvalue %Block %header.2, ptr %apart, 3
  store %Block %header, ptr %block
  store ptr %block, ptr %link
  %peak.at = getelementptr %Workspace, ptr %space, i32 0, i32 3
  %old.peak = load i64, ptr %peak.at
  %peak = call i64 @llvm.umax.i64(i64 %old.peak, i64 %end)
  store i64 %peak, ptr %peak.at
  ret ptr %buffer
refuse:
  ret ptr null
}

; The buffer may be one that the caller made, and that the source frees.
define internal void @give_back(ptr %space, ptr %buffer) {
start:
  %wanted = getelementptr i8, ptr %buffer, i64 -64
  %first.at = getelementptr %Workspace, ptr %space, i32 0, i32 2
  br label %look
look:
  %link = phi ptr [%first.at, %start], [%block, %compare]
  %block = load ptr, ptr %link
  %last = icmp eq ptr %block, null
  br i1 %last, label %foreign, label %compare
compare:
  %same = icmp eq ptr %block, %wanted
  br i1 %same, label %unlink, label %look
unlink:
  %next = load ptr, ptr %block
  store ptr %next, ptr %link
  %apart.at = getelementptr %Block, ptr %block, i32 0, i32 3
  %apart = load ptr, ptr %apart.at
  call void @free(ptr %apart)
  ret void
foreign:
  call void @free(ptr %buffer)
  ret void
}
