import re


def test_the_person_opens_a_port_and_is_told_of_jobs_that_end_with_the_chat(sandcell, model, any_backend):
    lines = [
        "/shell job start sleep 600",
        "/open 8000",
        "/open 8000",
        "/close 8000",
        "/close 8000",
        "/open web",
    ]
    run = sandcell("chat", stdin="\n".join(lines).encode())
    if any_backend == "restricted":
        assert "no sockets" in run.err
    else:
        opened, again, closed = re.findall(r"http://127\.0\.0\.1:\d+", run.out)
        assert opened == again == closed and "the model's code" in run.out
    for said in ("port 8000 is not open", "such as 8000, not web", "jobs end with the sandbox: `sleep 600`"):
        assert said in run.err
