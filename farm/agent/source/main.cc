// Usage: agent SOCKET FOLDER
//
// Serves TVM RPC sessions, one at a time and each in a child process, on a Unix socket; a name
// that starts with @ is abstract. Standard input is the coordinator's heartbeat: the agent answers
// each beat with a line, and exits, leaving nothing behind, when the beats stop.
#include <fcntl.h>
#include <ftw.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <string>

#include "session.h"

namespace {

constexpr auto kSilenceLimit = std::chrono::seconds(60);
constexpr int kStopSignals[] = {SIGHUP, SIGINT, SIGTERM, SIGPIPE};
volatile sig_atomic_t stop_requested = 0;

[[noreturn]] void Fail(const std::string& action) {
  std::fprintf(stderr, "The agent can't %s: %s\n", action.c_str(), std::strerror(errno));
  _exit(1);
}

void Say(const char* line) {
  std::puts(line);
  std::fflush(stdout);
}

void RemoveTree(const std::string& folder) {
  auto remove_one = [](const char* path, const struct stat*, int, FTW*) { return remove(path); };
  nftw(folder.c_str(), remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

int Listen(const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  errno = ENAMETOOLONG;
  if (name.size() >= sizeof(address.sun_path)) Fail("listen on " + name);
  name.copy(address.sun_path, name.size());
  if (name[0] == '@') address.sun_path[0] = '\0';
  const socklen_t size = offsetof(sockaddr_un, sun_path) + name.size();
  const int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  if (bind(listener, reinterpret_cast<sockaddr*>(&address), size) || listen(listener, 8)) {
    Fail("listen on " + name);
  }
  return listener;
}

// An abstract socket has no permissions: without this, any app on a phone could run code here.
bool IsOwnUser(int connection) {
  ucred peer;
  socklen_t size = sizeof(peer);
  if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size)) return false;
  if (peer.uid == geteuid()) return true;
  // The coordinator reads this line, to say why no session starts.
  std::fprintf(stderr, "The agent refused user %u: it serves only user %u\n", peer.uid, geteuid());
  return false;
}

class Session {
 public:
  explicit Session(std::string folder) : folder_(std::move(folder)) {}
  int connection() const { return connection_; }
  int exit_pipe() const { return exit_pipe_; }

  void Start(int connection) {
    End();
    int ends[2];
    if (mkdir(folder_.c_str(), 0700) || pipe(ends)) Fail("prepare " + folder_);
    const pid_t parent = getpid();
    child_ = fork();
    if (child_ < 0) Fail("start a session");
    if (child_ == 0) RunChild(connection, parent);
    close(ends[1]);
    exit_pipe_ = ends[0];
    connection_ = connection;
  }

  void End() {
    if (connection_ < 0) return;
    kill(child_, SIGKILL);
    waitpid(child_, nullptr, 0);
    close(connection_);
    close(exit_pipe_);
    connection_ = exit_pipe_ = -1;
    RemoveTree(folder_);
  }

 private:
  [[noreturn]] void RunChild(int connection, pid_t parent) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent || chdir(folder_.c_str())) _exit(1);
    for (int number : kStopSignals) signal(number, SIG_DFL);
    // What a kernel reads or prints must not pass for a heartbeat.
    dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    try {
      ServeSession(connection);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "The session failed: %s\n", error.what());
    }
    _exit(0);
  }

  std::string folder_;
  pid_t child_ = -1;
  int connection_ = -1;
  int exit_pipe_ = -1;
};

void Serve(int listener, Session& session) {
  auto last_beat = std::chrono::steady_clock::now();
  while (!stop_requested && std::chrono::steady_clock::now() - last_beat < kSilenceLimit) {
    pollfd watched[] = {{STDIN_FILENO, POLLIN, 0},
                        {session.connection(), POLLRDHUP, 0},
                        {session.exit_pipe(), POLLIN, 0},
                        {listener, POLLIN, 0}};
    if (poll(watched, 4, 5000) <= 0) continue;
    if (watched[0].revents) {
      char beats[64];
      if (read(STDIN_FILENO, beats, sizeof(beats)) <= 0) return;
      last_beat = std::chrono::steady_clock::now();
      Say("alive");
    }
    // A client that hangs up ends its session, even inside an endless kernel.
    if (watched[1].revents || watched[2].revents) session.End();
    if (watched[3].revents) {
      const int connection = accept(listener, nullptr, nullptr);
      if (IsOwnUser(connection)) {
        session.Start(connection);
      } else {
        close(connection);
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fprintf(stderr, "Usage: %s SOCKET FOLDER\n", argv[0]);
    return 2;
  }
  const std::string socket_name = argv[1], folder = argv[2];
  umask(077);
  const rlimit no_core_dumps{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_dumps);
  for (int number : kStopSignals) signal(number, [](int) { stop_requested = 1; });
  const int listener = Listen(socket_name);
  if (mkdir(folder.c_str(), 0700)) Fail("create " + folder);
  // By this, the next launch finds an agent that has frozen.
  if (FILE* file = std::fopen((folder + "/pid").c_str(), "w")) {
    std::fprintf(file, "%d\n", getpid());
    std::fclose(file);
  }
  Say("alive");

  Session session(folder + "/session");
  Serve(listener, session);
  session.End();
  RemoveTree(folder);
  if (socket_name[0] != '@') unlink(socket_name.c_str());
}
