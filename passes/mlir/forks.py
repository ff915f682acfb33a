"""The LLVM IR that hands a routine's arguments to the threads of the pool."""

from tilestep.passes.mlir.kernels.routine import Routine

_FORK = """
declare void @tilestep_fork(ptr, ptr, i64)
declare void @{share}({types})
define internal void @member(i64 %worker, ptr %frame) {{
  %all = load {frame}, ptr %frame
  {unpack}
  call void @{share}(i64 %worker{shared})
  ret void
}}
define void @{name}({arguments}) {{
start:
  %frame = alloca {frame}, align 64
  %alone = icmp eq i64 %a0, 1
  br i1 %alone, label %direct, label %fork
direct:
  call void @{share}(i64 0{shared})
  ret void
fork:
  {pack}
  call void @tilestep_fork(ptr @member, ptr %frame, i64 %a0)
  ret void
}}
"""

# Each of %a0 workers has a queue of %a1 pieces. One word counts those that are taken: its low half
# from the front, by the owner, and its high half from the back, by up to three others who are idle.
_FORK_IN_PIECES = """
declare void @tilestep_fork(ptr, ptr, i64)
declare void @{share}({types})
define internal void @member(i64 %worker, ptr %frame) {{
start:
  %all = load {frame}, ptr %frame
  {unpack}
  %queues.at = getelementptr {frame}, ptr %frame, i32 1
  %queues = load ptr, ptr %queues.at
  %reach = call i64 @llvm.umin.i64(i64 %a0, i64 4)
  br label %take
take:
  %distance = phi i64 [0, %start], [%distance, %run], [%further, %empty]
  %is.own = icmp eq i64 %distance, 0
  %neighbour = add i64 %worker, %distance
  %owner = urem i64 %neighbour, %a0
  %queue = getelementptr [64 x i8], ptr %queues, i64 %owner
  %one = select i1 %is.own, i64 1, i64 u0x100000000
  %counts = atomicrmw add ptr %queue, i64 %one monotonic
  %front = and i64 %counts, u0xFFFFFFFF
  %back = lshr i64 %counts, 32
  %end = sub i64 %a1, %back
  %is.left = icmp slt i64 %front, %end
  br i1 %is.left, label %run, label %empty
run:
  %last = sub i64 %end, 1
  %place = select i1 %is.own, i64 %front, i64 %last
  %first = mul i64 %owner, %a1
  %piece = add i64 %first, %place
  call void @{share}(i64 %worker, i64 %piece{rest})
  br label %take
empty:
  %further = add i64 %distance, 1
  %more = icmp ult i64 %further, %reach
  br i1 %more, label %take, label %done
done:
  ret void
}}
define void @{name}({arguments}) {{
start:
  %frame = alloca {{{frame}, ptr}}, align 64
  %queues = alloca [64 x i8], i64 %a0, align 64
  {pack}
  %queues.at = getelementptr {frame}, ptr %frame, i32 1
  store ptr %queues, ptr %queues.at
  br label %clear
clear:
  %worker = phi i64 [0, %start], [%next, %clear]
  %queue = getelementptr [64 x i8], ptr %queues, i64 %worker
  store i64 0, ptr %queue
  %next = add i64 %worker, 1
  %more = icmp ult i64 %next, %a0
  br i1 %more, label %clear, label %begin
begin:
  %alone = icmp eq i64 %a0, 1
  br i1 %alone, label %direct, label %fork
direct:
  call void @member(i64 0, ptr %frame)
  ret void
fork:
  call void @tilestep_fork(ptr @member, ptr %frame, i64 %a0)
  ret void
}}
"""


def fork_ir(routine: Routine, share: Routine) -> str:
    types = ["ptr" if parameter else "i64" for parameter in routine.parameters]
    frame, arguments = f"{{{', '.join(types)}}}", [f"{t} %a{i}" for i, t in enumerate(types)]
    return (_FORK_IN_PIECES if routine.has_pieces else _FORK).format(
        name=routine.name,
        share=share.name,
        frame=frame,
        types=", ".join(types),
        arguments=", ".join(arguments),
        shared="".join(f", {argument}" for argument in arguments[1:]),
        rest="".join(f", {argument}" for argument in arguments[2:]),
        unpack="\n".join(f"%a{i} = extractvalue {frame} %all, {i}" for i in range(len(types))),
        pack="\n".join(
            f"%p{i} = getelementptr {frame}, ptr %frame, i32 0, i32 {i}\n"
            f"store {argument}, ptr %p{i}"
            for i, argument in enumerate(arguments)
        ),
    )
