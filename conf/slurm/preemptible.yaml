# For a queue whose jobs are often pre-empted: short jobs, which start sooner, and many returns to the queue.
time: "01:00:00"
requeues: 100
