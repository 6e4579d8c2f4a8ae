// Call mtid-serve on this machine, with nothing but POSIX sockets.
//
//   g++ -std=c++17 -o route_client examples/route_client.cpp
//
// One route, for a start and the steps that are done:
//   ./route_client 8000 camera "fill kettle" "boil water"
//
// Or a run that the service keeps. Each change ends with an id, which makes it safe to send again:
//   ./route_client 8000 --begin job-17
//   ./route_client 8000 --next camera
//   ./route_client 8000 --done "fill kettle" job-17-1     (or --avoid, or --skip)
//   ./route_client 8000 --end
//
// In place of `camera`, name a text file with an observation's numbers. It prints the reply, which
// your JSON library can read. A job is over when "finished" is true. If "steps" is empty before
// that, nothing can be done: stop, and show "blocked" to a person.
// MTID_SESSION names this robot's session, and MTID_TOKEN is sent if set.

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include <cctype>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Socket {
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  ~Socket() { close(fd); }
};

// The request may or may not have reached the service.
struct NoReply : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string session_query() {
  const char* name = std::getenv("MTID_SESSION");
  if (!name) return "";
  std::ostringstream out;
  for (unsigned char c : std::string(name)) {
    if (std::isalnum(c))
      out << c;
    else
      out << '%' << std::hex << std::setw(2) << std::setfill('0') << int(c);
  }
  return "?session=" + out.str();
}

// `call` is a method and a path. Returns the reply's body, or throws the service's message.
std::string send_once(int port, const std::string& call, const std::string& json) {
  Socket connection;
  timeval limit{30, 0};
  setsockopt(connection.fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  if (connect(connection.fd, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0)
    throw NoReply("Nothing listens on port " + std::to_string(port) + ".");

  std::string request = call + session_query() + " HTTP/1.1\r\n";
  request += "Host: localhost\r\nConnection: close\r\n";
  if (const char* token = std::getenv("MTID_TOKEN"))
    request += "Authorization: Bearer " + std::string(token) + "\r\n";
  request += "Content-Type: application/json\r\n";
  request += "Content-Length: " + std::to_string(json.size()) + "\r\n\r\n" + json;
  for (size_t sent = 0; sent < request.size();) {
    ssize_t count = send(connection.fd, &request[sent], request.size() - sent, MSG_NOSIGNAL);
    if (count < 0) break;  // the service has refused early, and its reply says why
    sent += count;
  }

  std::string reply;
  char chunk[4096];
  ssize_t count;
  while ((count = recv(connection.fd, chunk, sizeof chunk, 0)) > 0) reply.append(chunk, count);
  size_t head = reply.find("\r\n\r\n");
  if (head == std::string::npos || reply.back() != '}') throw NoReply("The service did not reply.");
  std::string body = reply.substr(head + 4);
  if (reply.rfind("HTTP/1.1 200", 0) != 0) throw std::runtime_error(body);
  return body;
}

// A change that was applied before its reply was lost has the same id, so it counts once.
std::string ask(int port, const std::string& call, const std::string& json) {
  for (int attempt = 1;; ++attempt) {
    try {
      return send_once(port, call, json);
    } catch (const NoReply&) {
      if (attempt == 4) throw;
      sleep(1);
    }
  }
}

std::string json_string(const std::string& text) {
  std::ostringstream out;
  for (unsigned char c : text) {
    if (c < 0x20 || c == '"' || c == '\\')
      out << "\\u" << std::hex << std::setw(4) << std::setfill('0') << int(c);
    else
      out << c;
  }
  return '"' + out.str() + '"';
}

std::string json_numbers(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("Cannot open " + path + ".");
  std::ostringstream out;
  out << std::setprecision(9);  // enough for any float to arrive unchanged
  const char* comma = "";
  for (float value; file >> value; comma = ",") out << comma << value;
  if (!file.eof()) throw std::runtime_error(path + " must hold numbers, separated by spaces.");
  return '[' + out.str() + ']';
}

std::string json_start(const std::string& source) {
  return "\"start\": " + (source == "camera" ? json_string(source) : json_numbers(source));
}

std::string run(int port, const std::vector<std::string>& words) {
  const std::string& verb = words[0];
  std::string id = "\"id\": " + json_string(words.back());
  if (verb == "--begin" && words.size() == 2) return ask(port, "PUT /session", '{' + id + '}');
  if (verb == "--end" && words.size() == 1) return ask(port, "DELETE /session", "");
  if (verb == "--next" && words.size() == 2)
    return ask(port, "POST /session/route", '{' + json_start(words[1]) + '}');
  if ((verb == "--done" || verb == "--avoid" || verb == "--skip") && words.size() == 3) {
    std::string change = "{\"step\": " + json_string(words[1]) + ", " + id + '}';
    return ask(port, "POST /session/" + verb.substr(2), change);
  }
  if (verb.rfind("--", 0) == 0) throw std::invalid_argument(verb);
  std::string done;
  for (size_t i = 1; i < words.size(); ++i) done += (i > 1 ? "," : "") + json_string(words[i]);
  return ask(port, "POST /route", '{' + json_start(verb) + ", \"done\": [" + done + "]}");
}

int main(int argc, char** argv) {
  try {
    if (argc < 3) throw std::invalid_argument("too few");
    std::cout << run(std::atoi(argv[1]), {argv + 2, argv + argc}) << '\n';
  } catch (const std::invalid_argument&) {
    std::cerr << "Usage: route_client PORT camera|NUMBERS.txt [STEP_DONE]...\n"
                 "       route_client PORT --begin ID | --next camera|NUMBERS.txt | --end\n"
                 "       route_client PORT --done|--avoid|--skip STEP ID\n";
    return 2;
  } catch (const std::runtime_error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
