"""What pyproject.toml cannot declare: Python messages from proto/, and one wheel for every Python version."""

from pathlib import Path

from grpc_tools import protoc
from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

PROTO = Path("proto/shard.proto")
PACKAGE = "text_generation_server.shard"


class BuildWithMessages(build_py):
    def run(self) -> None:
        super().run()
        # An editable install imports from the source tree, and a wheel is packed from the build folder.
        root = Path("server" if self.editable_mode else self.build_lib)
        out = root.joinpath(*PACKAGE.split("."))
        out.mkdir(parents=True, exist_ok=True)
        arguments = [f"--proto_path={PROTO.parent}", f"--python_out={out}", f"--pyi_out={out}", str(PROTO)]
        if protoc.main(["protoc", *arguments]) != 0:
            raise CompileError(f"protoc could not compile {PROTO}")


setup(cmdclass={"build_py": BuildWithMessages}, options={"bdist_wheel": {"py_limited_api": "cp311"}})
