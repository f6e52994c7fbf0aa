"""What a model reads: tasks, facts, documents and labelled examples, from files, lists or the web.

Start with `task.py`. To add a built-in task, write a file like `ioi.py` and name it in `inputs.TASKS`.
"""
